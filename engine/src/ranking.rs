//! The one order in which values are ranked: largest first, and a tie goes to the lowest index.

use std::cmp::Ordering;

pub(crate) fn best_first(a: &(f32, u32), b: &(f32, u32)) -> Ordering {
    // Adding zero turns -0 into +0, which would otherwise win a tie under `total_cmp`.
    (b.0 + 0.0).total_cmp(&(a.0 + 0.0)).then(a.1.cmp(&b.1))
}

/// The `count` best values with their indices, or all of them if there are fewer.
pub fn top(values: &[f32], count: usize) -> Vec<(f32, u32)> {
    let mut ranked: Vec<(f32, u32)> = values.iter().copied().zip(0..).collect();
    if count < ranked.len() {
        ranked.select_nth_unstable_by(count, best_first);
        ranked.truncate(count);
    }
    ranked.sort_unstable_by(best_first);
    ranked
}

/// Returns the largest value, or minus infinity if there are none.
pub fn largest(values: &[f32]) -> f32 {
    // The maximum is taken in lanes and with a plain comparison, so that the loop vectorises.
    let larger = |a: f32, &b: &f32| if b > a { b } else { a };
    let (chunks, tail) = values.as_chunks::<16>();
    let step = |lanes: [f32; 16], chunk: &[f32; 16]| std::array::from_fn(|lane| larger(lanes[lane], &chunk[lane]));
    chunks.iter().fold([f32::NEG_INFINITY; 16], step).iter().chain(tail).fold(f32::NEG_INFINITY, larger)
}

pub fn argmax(values: &[f32]) -> usize {
    let largest = largest(values);
    values.iter().position(|&value| value == largest).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tie_goes_to_the_lowest_index() {
        assert_eq!(argmax(&[1.0, 3.0, 3.0]), 1);
        assert_eq!(argmax(&[-1.0, -0.0, 0.0]), 1);
        assert_eq!(top(&[-1.0, -0.0, 0.0, 2.0], 3), [(2.0, 3), (0.0, 1), (0.0, 2)]);
        assert_eq!(top(&[1.0, 2.0], 5), [(2.0, 1), (1.0, 0)]);
    }
}
