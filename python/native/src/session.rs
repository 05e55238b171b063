//! The session behind a `kengine.Model`.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result};
use kengine_base::setting::{self, Setting};
use kengine_base::{CancelToken, Silent};
use kengine_engine::Tokenizer;
use kengine_host::in_process::InProcess;
use pyo3::prelude::*;

use crate::errors::exception;
use crate::guest::Guest;
use crate::request::Request;
use crate::watch::watch;

/// How the libraries' messages name a setting here.
fn parameter(setting: Setting) -> String {
    match &setting.name()[..] {
        "probe" => "`probes`".into(),
        "set" => "`options`".into(),
        "input" => "`items`".into(),
        name => format!("`{name}`"),
    }
}

#[pyclass(frozen, module = "kengine._native")]
pub struct Session {
    session: kengine_study::Session,
    turn: Arc<Mutex<()>>,
    tokenizer: Arc<OnceLock<Arc<Tokenizer>>>,
}

impl Session {
    fn with_tokenizer<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Tokenizer) -> Result<T> + Send,
    ) -> PyResult<T> {
        let tokenizer = self.tokenizer.get().context("the model has no tokenizer");
        py.detach(|| work(tokenizer?)).map_err(|error| exception(py, &error))
    }
}

#[pymethods]
impl Session {
    #[new]
    fn new() -> Self {
        setting::spell_with(parameter);
        let session = kengine_study::Session::new(Arc::new(Silent), CancelToken::default());
        Self { session, turn: Arc::default(), tokenizer: Arc::default() }
    }

    /// Answers a request. Both are JSON. `guests` are the probes in this process, by the name that the request has for them.
    fn answer(
        &self,
        request: String,
        guests: BTreeMap<String, Py<PyAny>>,
        watcher: &Bound<'_, PyAny>,
    ) -> PyResult<String> {
        let guests = guests.into_iter().map(|(name, guest)| (name, Arc::new(Guest(guest)) as Arc<dyn InProcess>));
        let (session, tokenizer) = (self.session.with_in_process(guests.collect()), self.tokenizer.clone());
        watch(watcher, &session, self.turn.clone(), move |session| {
            Ok(Request::parse(&request)?.answer(session, &tokenizer)?.to_string())
        })
    }

    fn encode(&self, py: Python<'_>, text: &str, special_tokens: bool) -> PyResult<Vec<u32>> {
        self.with_tokenizer(
            py,
            |tokenizer| if special_tokens { tokenizer.encode(text) } else { tokenizer.encode_bare(text) },
        )
    }

    fn decode(&self, py: Python<'_>, tokens: Vec<u32>, special_tokens: bool) -> PyResult<String> {
        self.with_tokenizer(
            py,
            |tokenizer| if special_tokens { tokenizer.spell(&tokens) } else { tokenizer.decode(&tokens) },
        )
    }
}
