//! The median.

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut sorted = Vec::from_iter(values);
    sorted.sort_by(f64::total_cmp);
    let count = sorted.len();
    (count > 0).then(|| sorted[(count - 1) / 2].midpoint(sorted[count / 2]))
}
