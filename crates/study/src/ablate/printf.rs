//! C's `%g`, in which colibri writes its numbers.

/// Formats a finite value as C's `%.{digits}g` does.
pub(super) fn general(value: impl Into<f64>, digits: usize) -> String {
    let value = value.into();
    let scientific = format!("{value:.*e}", digits - 1);
    let (mantissa, exponent) = scientific.split_once('e').unwrap_or((&scientific, "0"));
    let exponent: i32 = exponent.parse().unwrap_or(0);
    let trimmed = |text: &str| {
        if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { text }.to_owned()
    };
    if (-4..digits as i32).contains(&exponent) {
        return trimmed(&format!("{value:.*}", (digits as i32 - 1 - exponent) as usize));
    }
    format!("{}e{exponent:+03}", trimmed(mantissa))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected text is that of the shell's `printf`.
    #[test]
    fn numbers_are_written_as_c_writes_them() {
        for (value, digits, expected) in [
            (0.0, 6, "0"),
            (-0.0, 6, "-0"),
            (100.0, 6, "100"),
            (2.5, 1, "2"),
            (0.125, 2, "0.12"),
            (0.0001, 5, "0.0001"),
            (0.000099999999, 5, "0.0001"),
            (0.00001234567, 6, "1.23457e-05"),
            (99999.4, 5, "99999"),
            (99999.5, 5, "1e+05"),
            (-1e30, 5, "-1e+30"),
            (1.5e-300, 6, "1.5e-300"),
            (0.1f32.into(), 17, "0.10000000149011612"),
        ] {
            assert_eq!(general(value, digits), expected);
        }
    }
}
