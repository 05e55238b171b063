//! The items of activation patching: a prompt, a donor, and the two tokens whose logits are compared.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use kengine_base::setting::FIELD;
use kengine_store::Sequence;
use serde_json::{Map, Value as Json};

use crate::fields::Content;
use crate::names::listed;
use crate::tokenise::Tokeniser;
use crate::values::{list, string, unquoted, whole_number};
use crate::{chat, check_token};

/// The fields that an item has beside its prompt.
pub(crate) struct Patching {
    donor: Json,
    target: Json,
    contrast: Json,
    positions: Option<Json>,
}

fn token_ids(value: Json, name: &str) -> Result<Vec<u64>> {
    let id = |id: &Json| whole_number(id).with_context(|| format!("{name} holds {id}, which is no token id"));
    list(value, name)?.iter().map(id).collect()
}

impl Patching {
    /// Takes these fields out of an item. A prompt that is a list of token ids becomes `input_ids`.
    pub fn take(fields: &mut Map<String, Json>) -> Result<Self> {
        for name in ["donor", "target", "contrast"] {
            ensure!(fields.contains_key(name), "the item has no {name} ({FIELD} names its column). {}", listed(fields));
        }
        if fields.get("prompt").is_some_and(Json::is_array) && !fields.contains_key("input_ids") {
            let ids = fields.shift_remove("prompt").unwrap_or_default();
            fields.insert("input_ids".into(), ids);
        }
        let [donor, target, contrast] =
            ["donor", "target", "contrast"].map(|name| fields.shift_remove(name).unwrap_or_default());
        Ok(Self { donor, target, contrast, positions: fields.shift_remove("positions") })
    }

    /// Returns the prompt followed by the target, the donor followed by the contrast, and their alignment.
    pub fn tokenise(self, prompt: Content, mut tokeniser: Tokeniser) -> Result<(Vec<Sequence>, Vec<[usize; 2]>)> {
        let (donor, context) = match &prompt {
            Content::Text { text, .. } => (
                Content::Text { text: string(self.donor, "donor")?, is_prompt: true },
                Preceding::Text(if tokeniser.is_chat { None } else { Some(text.clone()) }),
            ),
            Content::Tokens { .. } => {
                let context = Preceding::Ids { are_text: self.donor.is_string() };
                (Content::Tokens { ids: token_ids(self.donor, "donor")?, prompt_length: None }, context)
            }
            Content::Messages(_) => {
                (Content::Messages(chat::messages(self.donor).context("donor")?), Preceding::Text(None))
            }
            Content::Endings { .. } => {
                bail!("a patched prompt has a target and a contrast, and no continuation or choices")
            }
        };
        let mut side = |content: Content, ending: Json, [name, ending_name]: [&str; 2]| {
            let mut tokens = tokeniser.prompt(content).context(name.to_owned())?;
            ensure!(!tokens.is_empty(), "the {name} is empty");
            tokeniser.check(&tokens, 0).context(name.to_owned())?;
            let prompt_length = tokens.len();
            tokens.push(context.first_token(ending, &mut tokeniser).context(ending_name.to_owned())?);
            anyhow::Ok(Sequence { tokens, prompt_length })
        };
        let own = side(prompt, self.target, ["prompt", "target"])?;
        let theirs = side(donor, self.contrast, ["donor", "contrast"])?;
        let target = own.tokens[own.prompt_length];
        ensure!(
            target != theirs.tokens[theirs.prompt_length],
            "the target and the contrast both begin with token {target}, so the metric would be 0: move what they \
             share into the prompt and the donor"
        );
        let alignment = align(self.positions, [own.prompt_length, theirs.prompt_length]).context("positions")?;
        Ok((vec![own, theirs], alignment))
    }
}

/// What a target or a contrast follows.
enum Preceding {
    /// Token ids. A CSV file holds them as text, and then a target's id is text too.
    Ids { are_text: bool },
    /// The prompt, unless a chat template stands between.
    Text(Option<String>),
}

impl Preceding {
    fn first_token(&self, ending: Json, tokeniser: &mut Tokeniser) -> Result<u32> {
        let ending = match (self, ending) {
            (Self::Ids { are_text: true }, Json::String(text)) if text.trim() == text => {
                serde_json::from_str(&text).unwrap_or(text.into())
            }
            (_, ending) => ending,
        };
        let id = match (self, ending) {
            (_, Json::String(text)) => self.first_of_text(&text, tokeniser)?.into(),
            (_, ids @ Json::Array(_)) => token_ids(ids, "it")?[0],
            (Self::Ids { .. }, id) => whole_number(&id).with_context(|| format!("{id} is no token id"))?,
            (_, other) => bail!("{other} may be text or a token id: write text as a string, and an id in a list"),
        };
        check_token(id.into(), tokeniser.encoder.info)
    }

    /// Some tokenizers spell a word otherwise at the start of a text, so it is tokenised behind the prompt. Where it
    /// would merge with the prompt's last token there, it is tokenised alone.
    fn first_of_text(&self, text: &str, tokeniser: &mut Tokeniser) -> Result<u32> {
        let (prompt, join) = match self {
            Self::Text(Some(prompt)) => (&prompt[..], tokeniser.join(prompt, text)),
            _ => ("", ""),
        };
        let whole = format!("{prompt}{join}{text}");
        let tokenizer = tokeniser.tokenizer_for(&whole)?;
        let (before, both) = (tokenizer.encode_bare(prompt)?, tokenizer.encode_bare(&whole)?);
        let own = both
            .strip_prefix(&before[..])
            .map_or_else(|| tokenizer.encode_bare(&whole[prompt.len()..]), |own| Ok(own.into()))?;
        own.first().copied().filter(|_| !text.is_empty()).context("it has no tokens")
    }
}

/// Pairs the positions from the end, unless the item lists its own pairs. A negative position counts from the end.
fn align(positions: Option<Json>, lengths @ [own, theirs]: [usize; 2]) -> Result<Vec<[usize; 2]>> {
    let pairs: Vec<Json> = match positions.map(unquoted).transpose()? {
        None => return Ok((1..=own.min(theirs)).rev().map(|back| [own - back, theirs - back]).collect()),
        Some(Json::Object(pairs)) => {
            // A Parquet file pads each row's object with the keys of the others.
            let given = pairs.into_iter().filter(|(_, source)| !source.is_null());
            given.map(|(key, source)| [key.parse().unwrap_or(key.into()), source].into()).collect()
        }
        Some(pairs) => list(pairs, "it")?,
    };
    let mut sources = BTreeMap::new();
    for pair in pairs {
        let [first, second]: [f64; 2] =
            serde_json::from_value(pair.clone()).ok().with_context(|| format!("{pair} is not a pair of positions"))?;
        let within = |number: f64, side: usize| {
            let (length, name) = (lengths[side] as f64, ["prompt", "donor"][side]);
            ensure!(
                number.fract() == 0.0 && (-length..length).contains(&number),
                "the {name} has {length} tokens, and no position {number}"
            );
            Ok(number.rem_euclid(length) as usize)
        };
        ensure!(sources.insert(within(first, 0)?, within(second, 1)?).is_none(), "position {first} is mapped twice");
    }
    ensure!(!sources.is_empty(), "it is empty");
    Ok(sources.into_iter().map(Into::into).collect())
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{Rng, SeedableRng};
    use serde_json::json;

    use super::*;

    #[test]
    fn pairs_from_the_end_give_the_default_alignment_in_every_spelling() {
        let mut random = ChaCha8Rng::seed_from_u64(5);
        for _ in 0..200 {
            let lengths = [0; 2].map(|_| 1 + random.next_u32() as usize % 9);
            let backs = || (1..=lengths[0].min(lengths[1]) as i64).map(|back| -back);
            let expected = align(None, lengths).unwrap();
            assert_eq!(expected.last(), Some(&lengths.map(|length| length - 1)));
            let pairs: Json = backs().map(|back| json!([back, lengths[1] as i64 + back])).collect();
            let object: Json = backs().map(|back| (back.to_string(), back)).collect();
            for spelling in [pairs.to_string().into(), pairs, object] {
                assert_eq!(align(Some(spelling), lengths).unwrap(), expected);
            }
            assert!(align(Some(json!([[lengths[0], 0]])), lengths).is_err());
        }
    }
}
