//! The median and other quantiles.

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut sorted = Vec::from_iter(values);
    sorted.sort_by(f64::total_cmp);
    let count = sorted.len();
    (count > 0).then(|| sorted[(count - 1) / 2].midpoint(sorted[count / 2]))
}

/// Interpolates between the two nearest of the sorted values, as NumPy and llama.cpp do.
pub(crate) fn quantile(sorted: &[f64], share: f64) -> f64 {
    let place = share * (sorted.len() - 1) as f64;
    let (low, high) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
    low + (high - low) * place.fract()
}
