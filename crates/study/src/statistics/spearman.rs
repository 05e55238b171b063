//! Spearman's rank correlation.

/// Returns the rank correlation, with tied values sharing their mean rank. It is `None` for fewer than three pairs, or
/// if one side is constant.
pub(crate) fn spearman(pairs: &[[f64; 2]]) -> Option<f64> {
    let [left, right] = [0, 1].map(|side| centred_ranks(pairs.iter().map(|pair| pair[side]).collect()));
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let spread = (dot(&left, &left) * dot(&right, &right)).sqrt();
    (pairs.len() >= 3 && spread > 0.0).then(|| dot(&left, &right) / spread)
}

fn centred_ranks(values: Vec<f64>) -> Vec<f64> {
    let mut sorted = values.clone();
    sorted.sort_by(f64::total_cmp);
    let rank = |value: f64| {
        let (below, up_to) = (sorted.partition_point(|&x| x < value), sorted.partition_point(|&x| x <= value));
        ((below + up_to) as f64 - sorted.len() as f64) / 2.0
    };
    values.into_iter().map(rank).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ties_share_a_rank() {
        // Ranks 1, 2.5, 2.5, 4 against 1, 3, 2, 4: a covariance of 4.5 over the root of 4.5 * 5.
        let tied = spearman(&[[1.0, 10.0], [2.0, 30.0], [2.0, 20.0], [9.0, 40.0]]);
        assert_eq!(tied, Some(4.5 / 22.5f64.sqrt()));
        assert_eq!(spearman(&[[1.0, 3.0], [2.0, 2.0], [5.0, -7.0]]), Some(-1.0));
        assert_eq!(spearman(&[[1.0, 3.0], [2.0, 3.0], [5.0, 3.0]]), None);
        assert_eq!(spearman(&[[1.0, 3.0], [2.0, 4.0]]), None);
    }
}
