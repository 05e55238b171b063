//! Where the backward pass begins: each loss's gradient at the head's input.

use anyhow::{Result, ensure};
use rayon::prelude::*;

use crate::Precision::F32;
use crate::adjoints::Adjoints;
use crate::architecture::Architecture;
use crate::cpu::each_row;
use crate::{Goal, Kernel, Loss, Matrix};

/// Returns each loss's gradient for these rows of logits.
pub(super) fn gradients(
    backend: &impl Adjoints,
    kernel: Kernel,
    architecture: &Architecture,
    logits: &Matrix,
    goals: &[Goal],
    losses: &[Loss],
) -> Result<Vec<Matrix>> {
    let (head, mut shares) = (&architecture.head, logits.clone());
    each_row(&mut shares, F32, |_, row| softmax(kernel, row));
    // A soft cap's derivative follows from the capped logit.
    let slope = |logit: f32| architecture.logits_cap.map_or(1.0, |cap| 1.0 - (logit / cap) * (logit / cap));
    let through_head = |mut by_logits: Matrix| {
        if architecture.logits_cap.is_some() {
            each_row(&mut by_logits, F32, |index, row| {
                row.iter_mut().zip(logits.row(index)).for_each(|(gradient, &logit)| *gradient *= slope(logit));
            });
        }
        backend.download(backend.linear(&backend.upload(by_logits)?, &head.reversed(), F32)?)
    };
    let of_loss = |&loss: &Loss| {
        let mut gradient = match loss {
            Loss::Gold => {
                let mut by_logits = shares.clone();
                for (row, goal) in by_logits.rows_mut().zip(goals) {
                    goal.gold.into_iter().for_each(|gold| row[gold as usize] -= 1.0);
                }
                through_head(by_logits)?
            }
            Loss::Kl => {
                ensure!(goals.iter().all(|goal| goal.reference.len() == logits.width()), "the KL has no reference");
                let mut by_logits = Matrix::from_rows(logits.width(), goals.iter().map(|goal| &goal.reference[..]));
                each_row(&mut by_logits, F32, |index, row| {
                    softmax(kernel, row);
                    row.iter_mut()
                        .zip(shares.row(index))
                        .for_each(|(reference, share)| *reference = share - *reference);
                });
                through_head(by_logits)?
            }
            // Only two logits count, so two rows of the head take the place of a product with all of it.
            Loss::Draw(draw) => {
                let of_row =
                    |(index, goal): (usize, &Goal)| Pair::draw(shares.row(index), goal.uniforms[usize::from(draw)]);
                let pairs: Vec<Pair> = goals.par_iter().enumerate().map(of_row).collect();
                let tokens: Vec<u32> = pairs.iter().flat_map(|pair| pair.tokens).collect();
                let rows = backend.download(backend.embed(&head.weight, &tokens, 1.0, F32)?)?;
                let mut gradient = Matrix::unfilled(goals.len(), rows.width());
                each_row(&mut gradient, F32, |index, row| {
                    let [one, other] = pairs[index].tokens.map(|token| slope(logits.row(index)[token as usize]));
                    let both = rows.row(2 * index).iter().zip(rows.row(2 * index + 1));
                    row.iter_mut()
                        .zip(both)
                        .for_each(|(to, (first, second))| *to = (first * one - second * other) * pairs[index].factor);
                });
                gradient
            }
        };
        gradient.values_mut().iter_mut().for_each(|value| *value /= architecture.logits_divisor);
        gradient.rows_mut().zip(goals).filter(|(_, goal)| goal.gold.is_none()).for_each(|(row, _)| row.fill(0.0));
        Ok(gradient)
    };
    losses.iter().map(of_loss).collect()
}

fn softmax(kernel: Kernel, logits: &mut [f32]) {
    let total = kernel.exponentiate(logits, 1.0, f32::NEG_INFINITY);
    logits.iter_mut().for_each(|share| *share /= total);
}

/// Two different tokens, and a factor for the difference of their logits.
///
/// To second order, a change of the logits has a KL of half its variance under the model's distribution. A variance is
/// half the mean squared difference between two draws, and two equal draws add nothing. So only unequal pairs are
/// drawn, and their chance goes into the factor. A single drawn label has the same mean, but at a confident position
/// it is nearly always the likeliest token and then rarely a huge term.
struct Pair {
    tokens: [u32; 2],
    factor: f32,
}

impl Pair {
    fn draw(shares: &[f32], [first, second]: [f64; 2]) -> Self {
        let shares = || shares.iter().copied().map(f64::from);
        let total: f64 = shares().sum();
        let (one, chance) = pick(shares().map(|share| share * (total - share)), first);
        let (other, _) =
            pick(shares().enumerate().map(|(token, share)| if token == one { 0.0 } else { share }), second);
        Self { tokens: [one as u32, other as u32], factor: ((chance / 2.0).sqrt() / total) as f32 }
    }
}

/// Picks an index with a chance in proportion to its mass. Also returns the total mass.
fn pick(masses: impl Iterator<Item = f64> + Clone, uniform: f64) -> (usize, f64) {
    let (total, mut sum) = (masses.clone().sum::<f64>(), 0.0);
    let reaches = |mass: f64| {
        sum += mass;
        sum > uniform * total
    };
    (masses.into_iter().position(reaches).unwrap_or(0), total)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::Cpu;

    /// With two tokens every draw is the same pair, whose gradient is a multiple of the gold token's.
    #[test]
    fn a_draw_passes_the_cap_on_the_logits_as_the_gold_token_does() {
        let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/models/gemma4_text");
        let crate::Checkpoint { mut architecture, tensors, .. } = crate::Checkpoint::open(&folder).unwrap();
        (architecture.head.weight, architecture.logits_cap) = (architecture.head.weight.slice(0, 2), Some(2.0));
        let (logits, cpu) = (Matrix::from_rows(2, [&[1.5, 0.5][..]].into_iter()), Cpu::new(tensors, Kernel::fastest()));
        let goal = Goal { gold: Some(1), uniforms: vec![[0.0, 0.0]], reference: Vec::new() };
        let both = gradients(&cpu, cpu.kernel, &architecture, &logits, &[goal], &[Loss::Gold, Loss::Draw(0)]).unwrap();
        let share = 1.0 / (1.0 + (-1.0f32).exp());
        for (gold, drawn) in both[0].values().iter().zip(both[1].values()) {
            assert!((gold / share - drawn / (share * (1.0 - share)).sqrt()).abs() < 1e-6, "{gold}, {drawn}");
        }
    }

    #[test]
    fn the_mean_square_of_a_pair_is_the_variance() {
        let (shares, change) = ([0.9, 0.05, 0.0, 0.03, 0.02], [0.5, -1.0, 7.0, 2.0, 0.25]);
        let moment = |power: i32| {
            shares.iter().zip(change).map(|(share, change): (&f32, f32)| share * change.powi(power)).sum::<f32>()
        };
        let steps = || (0..1000).map(|step| (f64::from(step) + 0.5) / 1000.0);
        let square = |uniforms| {
            let Pair { tokens: [one, other], factor } = Pair::draw(&shares, uniforms);
            f64::from((change[one as usize] - change[other as usize]) * factor).powi(2)
        };
        let mean = steps().flat_map(|first| steps().map(move |second| [first, second])).map(square).sum::<f64>() / 1e6;
        assert!((mean / f64::from(moment(2) - moment(1).powi(2)) - 1.0).abs() < 0.005, "{mean}");
    }
}
