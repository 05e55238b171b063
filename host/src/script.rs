//! A script that is attached to an interpreter's component, as a last custom section.
//!
//! The result is one valid component that holds the whole probe. Only the interpreter is compiled, so an edit to the
//! script costs no compilation. The interpreter reads the script from its stdin.

const NAME: &[u8] = b"kengine:script";
/// The section's id, its size in five bytes of LEB128, and its name with that name's length.
const HEADER_BYTES: usize = 1 + 5 + 1 + NAME.len();

fn header(script_bytes: usize) -> Vec<u8> {
    let size = 1 + NAME.len() + script_bytes + size_of::<u32>();
    let digits = (0..5).map(|place| (size >> (7 * place)) as u8 & 0x7f | if place < 4 { 0x80 } else { 0 });
    [0].into_iter().chain(digits).chain([NAME.len() as u8]).chain(NAME.iter().copied()).collect()
}

/// The section ends with the script's length, so that it can be found from the end of the component.
pub fn attach_script(interpreter: &[u8], script: &[u8]) -> Vec<u8> {
    [interpreter, &header(script.len()), script, &(script.len() as u32).to_le_bytes()].concat()
}

/// Returns the interpreter and its script, or `None` for any other component.
pub(crate) fn detach(wasm: &[u8]) -> Option<(&[u8], &[u8])> {
    let (rest, length) = wasm.split_last_chunk()?;
    let (rest, script) = rest.split_at(rest.len().checked_sub(u32::from_le_bytes(*length) as usize)?);
    let (interpreter, found) = rest.split_at(rest.len().checked_sub(HEADER_BYTES)?);
    (found == header(script.len())).then_some((interpreter, script))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Source;

    #[test]
    fn a_component_with_a_script_is_valid_and_comes_apart_again() {
        let (plain, engine) = (Source::built_in("top-p").unwrap().wasm, wasmtime::Engine::default());
        assert!(detach(&plain).is_none());
        for length in [0, 1, 108, 109, 70_000] {
            let (script, both) = (vec![7; length], attach_script(&plain, &vec![7; length]));
            assert_eq!(detach(&both), Some((&plain[..], &script[..])));
            assert!(detach(&both[..both.len() - 1]).is_none_or(|(_, found)| found != script));
        }
        wasmtime::component::Component::from_binary(&engine, &attach_script(&plain, &[7; 200])).unwrap();
    }
}
