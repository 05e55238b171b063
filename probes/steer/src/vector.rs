//! A vector from a file: numbers in text, or a `.npy` array of floats.

use kengine_probe::Result;

pub fn parse(bytes: &[u8]) -> Result<Vec<f32>> {
    let values = match bytes {
        [0x93, b'N', b'U', b'M', b'P', b'Y', 1, _, low, high, rest @ ..] => {
            array(u16::from_le_bytes([*low, *high]), rest)?
        }
        [0xff, 0xfe, units @ ..] => text(&utf16(units, u16::from_le_bytes))?,
        [0xfe, 0xff, units @ ..] => text(&utf16(units, u16::from_be_bytes))?,
        _ => text(str::from_utf8(bytes).map_err(|_| "it is neither text nor a .npy array")?)?,
    };
    if values.iter().all(|value| value.is_finite()) { Ok(values) } else { Err("it holds NaN or infinity".into()) }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> String {
    String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
}

fn text(text: &str) -> Result<Vec<f32>> {
    let words = text.split(|letter: char| letter.is_whitespace() || ",;[]\"\u{feff}\u{1a}".contains(letter));
    let number = |word: &str| {
        word.parse().map_err(|_| format!("\"{}\" is no number", word.chars().take(40).collect::<String>()))
    };
    words.filter(|word| !word.is_empty()).map(number).collect()
}

fn array(header_length: u16, rest: &[u8]) -> Result<Vec<f32>> {
    let (header, data) = rest.split_at_checked(header_length.into()).ok_or("it is cut short")?;
    match String::from_utf8_lossy(header) {
        header if header.contains("'<f4'") => {
            Ok(data.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect())
        }
        header if header.contains("'<f8'") => {
            Ok(data.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes) as f32).collect())
        }
        _ => Err("the array is neither float32 nor float64".into()),
    }
}
