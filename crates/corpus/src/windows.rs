//! Cuts running text into items that fit the context.

use anyhow::{Result, ensure};
use kengine_base::setting::WINDOW;
use kengine_engine::TokenStream;
use serde_json::{Map, Value as Json};

use crate::formats::Pieces;
use crate::{Encoder, Purpose};

const DEFAULT_WINDOW: usize = 512;

/// The tokens in a window if the user names no number.
pub(crate) fn default_window(encoder: &Encoder, purpose: Purpose) -> usize {
    let room = match purpose {
        Purpose::Generate { room } => room,
        Purpose::Score | Purpose::Patch => 0,
    };
    DEFAULT_WINDOW.min(encoder.info.context_length.saturating_sub(room).max(2))
}

/// Cuts a document into windows of token ids as it is read. The windows do not overlap, and each has the special tokens
/// that any text gets. A document that fits one window stays text.
pub(crate) struct Windows<'a> {
    pieces: Pieces<'a>,
    /// The stream is gone once the document has ended.
    stream: Option<TokenStream<'a>>,
    /// The tokens that are in no window yet.
    waiting: Vec<u32>,
    /// The text so far, for as long as it may be all of a document that fits one window.
    whole: Option<String>,
    frame: [Vec<u32>; 2],
    window: usize,
    context: usize,
    purpose: Purpose,
    /// The number of windows so far, if they are cut as `llama-perplexity` cuts them.
    llama_windows: Option<usize>,
}

impl<'a> Windows<'a> {
    pub fn new(
        pieces: Pieces<'a>,
        window: usize,
        is_llama: bool,
        frame: [Vec<u32>; 2],
        encoder: &Encoder<'a>,
        purpose: Purpose,
    ) -> Result<Self> {
        ensure!(window > frame.concat().len(), "{WINDOW} {window} leaves no room beside the special tokens");
        let (stream, context) = (Some(TokenStream::new(encoder.tokenizer()?)), encoder.info.context_length);
        let waiting = if is_llama { frame[0].clone() } else { Vec::new() };
        Ok(Self {
            llama_windows: is_llama.then_some(0),
            pieces,
            stream,
            waiting,
            whole: Some(String::new()),
            frame,
            window,
            context,
            purpose,
        })
    }

    /// Returns the fields of the next window's item.
    pub fn next(&mut self) -> Result<Option<Map<String, Json>>> {
        let Some(count) = self.llama_windows else {
            return Ok(self.next_framed()?.map(|(name, value)| Map::from_iter([(name.into(), value)])));
        };
        let (window, context) = (self.window, self.context);
        ensure!((3..=context).contains(&window), "{WINDOW} {window} is not from 3 to the model's context of {context}");
        while self.waiting.len() < window && self.read_more()? {}
        if self.waiting.len() < window {
            ensure!(count > 0, "its {} tokens do not fill a {WINDOW} of {window}", self.waiting.len());
            return Ok(None);
        }
        // The text is framed once, and a BOS then replaces each window's first token.
        let mut ids = Vec::from_iter(self.waiting.drain(..window));
        ids[0] = self.frame[0].first().copied().unwrap_or(ids[0]);
        self.llama_windows = Some(count + 1);
        Ok(Some(Map::from_iter([
            ("input_ids".into(), ids.into()),
            ("kengine.prompt_length".into(), (window / 2 + 1).into()),
        ])))
    }

    /// Returns the name and the value of the field that holds the next window.
    fn next_framed(&mut self) -> Result<Option<(&'static str, Json)>> {
        let (window, context, [before, after]) = (self.window, self.context, self.frame.clone());
        let own = window - before.len() - after.len();
        while self.waiting.len() <= own.min(context) && self.read_more()? {}
        if let Some(text) = self.whole.take().filter(|_| self.stream.is_none() && self.waiting.len() <= own) {
            self.waiting.clear();
            return Ok(Some(("text", text.into())));
        }
        if self.waiting.is_empty() {
            return Ok(None);
        }
        ensure!(window <= context, "{WINDOW} {window} is longer than the model's context of {context}");
        let ids = [before, self.waiting.drain(..own.min(self.waiting.len())).collect(), after].concat();
        // A window's first token is never scored, so a last window of one token loses nothing.
        Ok((ids.len() > 1 || self.purpose != Purpose::Score).then(|| ("input_ids", ids.into())))
    }

    /// Returns false if the document had ended already.
    fn read_more(&mut self) -> Result<bool> {
        let Some(mut stream) = self.stream.take() else { return Ok(false) };
        match self.pieces.next().transpose()? {
            Some(piece) => {
                self.whole.iter_mut().for_each(|whole| whole.push_str(&piece));
                self.waiting.extend(stream.push(&piece)?);
                self.stream = Some(stream);
            }
            None => self.waiting.extend(stream.finish()?),
        }
        Ok(true)
    }
}
