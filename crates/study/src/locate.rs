//! From a model's name to its files, which may have to be fetched from the hub.

use std::collections::BTreeSet;
use std::fs::DirEntry;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kengine_base::{Classify, ErrorKind, Reporter};
use kengine_engine::files::{
    CONFIG_FILE, GENERATION_FILE, GgufHeader, INDEX_FILE, QUANTISATION_FILE, SINGLE_FILE, TEXT_FILES, TIKTOKEN_FILE,
    TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, companion_files, gguf_part_names, indexed_bytes, shard_names,
    tower_shard_names,
};
use kengine_engine::{Checkpoint, Description, ModelInfo, Overview, TextSource};
use kengine_hub::{Snapshot, is_plain_name};
use serde::Serialize;

/// A file with one of these extensions holds weights, whether or not kengine reads them.
const WEIGHT_EXTENSIONS: [&str; 5] = ["safetensors", "bin", "pt", "pth", "gguf"];

/// A model whose small files are at hand, so that a job can check its input before any weights are downloaded.
pub(crate) struct Located<'a> {
    /// The commit, for a model from the hub.
    pub revision: Option<String>,
    state: State<'a>,
}

enum State<'a> {
    Whole(Checkpoint),
    Remote(Description, Box<HubModel<'a>>),
}

impl<'a> Located<'a> {
    /// `model` is a path, or `owner/name` or `owner/name/file.gguf` with an optional `@revision`.
    pub fn find(model: &'a str, reporter: &'a dyn Reporter) -> Result<Self> {
        if Path::new(model).exists() {
            return Ok(Self { revision: None, state: State::Whole(Checkpoint::open(Path::new(model))?) });
        }
        let remote = HubModel::find(model, reporter)?;
        let revision = Some(remote.snapshot.commit.clone());
        let state = match remote.fetch_small_files().with_context(|| format!("the model {model}"))? {
            Some(description) => State::Remote(description, Box::new(remote)),
            None => State::Whole(Checkpoint::open(&remote.path())?),
        };
        Ok(Self { revision, state })
    }

    pub fn info(&self) -> &ModelInfo {
        match &self.state {
            State::Whole(checkpoint) => checkpoint.info(),
            State::Remote(description, _) => description.info(),
        }
    }

    pub fn text(&self) -> &TextSource {
        match &self.state {
            State::Whole(checkpoint) => checkpoint.text(),
            State::Remote(description, _) => &description.text,
        }
    }

    /// Downloads the weights if necessary.
    pub fn into_checkpoint(self) -> Result<Checkpoint> {
        match self.state {
            State::Whole(checkpoint) => Ok(checkpoint),
            State::Remote(_, remote) => {
                let fetched = remote.weight_files().and_then(|files| remote.snapshot.require(&files));
                fetched.with_context(|| format!("the model {}", remote.name))?;
                Checkpoint::open(&remote.path())
            }
        }
    }
}

/// Fetches the towers, the licence, the code and the other files that must go with a copy of a model from the hub.
pub(crate) fn fetch_companions(model: &str, reporter: &dyn Reporter) -> Result<()> {
    if Path::new(model).exists() {
        return Ok(());
    }
    let (HubModel { snapshot, gguf, .. }, mut asked) = (HubModel::find(model, reporter)?, BTreeSet::new());
    if gguf.is_none() && !snapshot.has(SINGLE_FILE) {
        let towers = Vec::from_iter(tower_shard_names(&snapshot.folder().join(INDEX_FILE))?);
        snapshot.require(&towers).with_context(|| format!("the towers of {model}"))?;
    }
    // A file of code can import further ones.
    while gguf.is_none() {
        let new: Vec<String> =
            companion_files(&snapshot.folder()).into_iter().filter(|name| asked.insert(name.clone())).collect();
        if new.is_empty() || !snapshot.fetch_if_possible(&new) {
            break;
        }
    }
    for name in asked.iter().filter(|name| name.ends_with(".py") && snapshot.is_in_doubt(name)) {
        reporter.note(&format!(
            "warning: the pruned model will lack {name}, which its auto_map needs: it could not be fetched"
        ));
    }
    Ok(())
}

/// Describes a model from its small files alone. Also returns the size of its weights, if those files tell it.
pub(crate) fn describe(model: &str, reporter: &dyn Reporter) -> Result<(Description, Option<usize>)> {
    let (path, of_config) = (Path::new(model), |folder: &Path| {
        anyhow::Ok((Description::of_folder(folder)?, indexed_bytes(&folder.join(INDEX_FILE))))
    });
    let described = || {
        if path.is_dir() && !path.join(SINGLE_FILE).exists() {
            return of_config(path);
        }
        Ok(match Located::find(model, reporter)?.state {
            State::Whole(checkpoint) => (checkpoint.description(), Some(checkpoint.identity().weights_bytes)),
            State::Remote(description, remote) => (description, indexed_bytes(&remote.path().join(INDEX_FILE))),
        })
    };
    described().classify(ErrorKind::Model)
}

#[derive(Serialize)]
pub struct Inspection {
    pub revision: Option<String>,
    pub supported: bool,
    /// Why the model is not supported.
    pub reason: Option<String>,
    #[serde(flatten)]
    pub overview: Option<Overview>,
}

/// Describes a model without downloading its weights. An unsupported model is no error: the result gives the reason.
pub fn inspect_model(model: &str, reporter: &dyn Reporter) -> Result<Inspection> {
    let (revision, overview) = if Path::new(model).exists() {
        (None, overview_of_path(Path::new(model)))
    } else {
        let remote = HubModel::find(model, reporter).classify(ErrorKind::Model)?;
        let overview = remote.overview().with_context(|| format!("the model {model}")).classify(ErrorKind::Model)?;
        (Some(remote.snapshot.commit), overview)
    };
    let reason = overview.as_ref().err().map(|error| format!("{error:#}"));
    Ok(Inspection { revision, supported: reason.is_none(), reason, overview: overview.ok() })
}

/// A folder that has no weights at all is described by its config.
fn overview_of_path(path: &Path) -> Result<Overview> {
    let is_weights = |entry: DirEntry| {
        entry.path().extension().is_some_and(|kind| WEIGHT_EXTENSIONS.iter().any(|known| kind == *known))
    };
    match path.read_dir().map(|entries| entries.flatten().any(is_weights)) {
        Ok(false) => Overview::of_description(&Description::of_folder(path)?, indexed_bytes(&path.join(INDEX_FILE))),
        _ => Overview::of_checkpoint(path),
    }
}

struct HubModel<'a> {
    name: &'a str,
    snapshot: Snapshot<'a>,
    /// The GGUF file's path in the repository, if the model is such a file.
    gguf: Option<&'a str>,
    reporter: &'a dyn Reporter,
}

impl<'a> HubModel<'a> {
    fn find(model: &'a str, reporter: &'a dyn Reporter) -> Result<Self> {
        let (id, revision) = model.split_once('@').unwrap_or((model, "main"));
        let (repo, gguf) = id.match_indices('/').nth(1).map_or((id, None), |(at, _)| (&id[..at], Some(&id[at + 1..])));
        let is_id = repo.contains('/')
            && !repo.ends_with(".gguf")
            && gguf.is_none_or(|file| file.ends_with(".gguf"))
            && id.split('/').chain(revision.split('/')).all(is_plain_name);
        ensure!(is_id, "the model \"{model}\" is neither a folder, a file, nor a hub id such as owner/name");
        let (name, kind) = gguf.map_or((CONFIG_FILE, "folder"), |file| (file, "file"));
        let snapshot = Snapshot::find(repo, revision, name, reporter)
            .with_context(|| format!("the model {model} is no {kind} and is not cached"))?
            .with_context(|| format!("the model {model} is no {kind}, and the hub has no {name} for it"))?;
        Ok(Self { name: model, snapshot, gguf, reporter })
    }

    fn path(&self) -> PathBuf {
        self.gguf.map_or(self.snapshot.folder(), |file| self.snapshot.folder().join(file))
    }

    /// Names the files of the weights, as far as the cache shows them.
    fn weight_files(&self) -> Result<Vec<String>> {
        Ok(match self.gguf {
            Some(file) => gguf_part_names(file),
            None if self.snapshot.has(SINGLE_FILE) || !self.snapshot.has(INDEX_FILE) => vec![SINGLE_FILE.into()],
            None => shard_names(&self.snapshot.folder().join(INDEX_FILE))?.into_iter().collect(),
        })
    }

    fn has_weights(&self) -> Result<bool> {
        Ok(self.weight_files()?.iter().all(|file| self.snapshot.has(file)))
    }

    fn has_vocabulary(&self) -> bool {
        self.snapshot.has(TOKENIZER_FILE) || self.snapshot.has(TIKTOKEN_FILE)
    }

    fn may_lack_tokens(&self) -> bool {
        self.has_vocabulary() && self.snapshot.is_in_doubt(TOKENIZER_CONFIG_FILE)
    }

    /// Fetches all but the weights. If those are not cached, it refuses a model that it can tell is unsupported, and
    /// returns its description.
    fn fetch_small_files(&self) -> Result<Option<Description>> {
        let (snapshot, has_weights) = (&self.snapshot, self.has_weights()?);
        if self.gguf.is_some() {
            return (!has_weights).then(|| Description::of_gguf(&self.path(), self.gguf_headers()?.0)).transpose();
        }
        snapshot.require(&[CONFIG_FILE])?;
        let optional = [&[GENERATION_FILE][..], &TEXT_FILES].concat();
        if has_weights {
            // Other clients do not always record which files the hub lacks. A cache that has the tokenizer too is
            // taken to be complete, unless it says otherwise.
            let is_complete = self.has_vocabulary() && snapshot.has(TOKENIZER_CONFIG_FILE);
            let wanted: Vec<&str> =
                optional.into_iter().filter(|file| !is_complete || snapshot.expects(file)).collect();
            if snapshot.fetch_if_possible(&wanted) && !self.has_vocabulary() {
                snapshot.fetch_if_possible(&[TIKTOKEN_FILE]);
            }
            if self.may_lack_tokens() {
                self.reporter.note(&format!(
                    "warning: {TOKENIZER_CONFIG_FILE} is not cached, so any tokens that it adds are unknown"
                ));
            }
            return Ok(None);
        }
        snapshot.fetch(QUANTISATION_FILE)?;
        Description::of_folder(&self.path())?;
        let is_found =
            snapshot.has(INDEX_FILE) || snapshot.size(SINGLE_FILE)?.is_some() || snapshot.fetch(INDEX_FILE)?;
        ensure!(is_found, "the hub has neither {SINGLE_FILE} nor {INDEX_FILE} for it");
        optional.iter().try_for_each(|file| snapshot.fetch(file).map(drop))?;
        if !self.has_vocabulary() {
            snapshot.fetch(TIKTOKEN_FILE)?;
        }
        ensure!(
            !self.may_lack_tokens(),
            "the hub answers 404 for {TOKENIZER_CONFIG_FILE} without saying that the model has none, and token ids \
             depend on it: try again"
        );
        let doubtful: Vec<&str> =
            optional.into_iter().chain([QUANTISATION_FILE]).filter(|file| snapshot.is_in_doubt(file)).collect();
        if !doubtful.is_empty() {
            self.reporter.note(&format!(
                "The hub answers 404 without a reason for {}, so the model is taken to have none.",
                doubtful.join(", ")
            ));
        }
        Description::of_folder(&self.path()).map(Some)
    }

    /// The outer error is the hub's. The inner one says why the model is not supported.
    fn overview(&self) -> Result<Result<Overview>> {
        let (snapshot, path) = (&self.snapshot, self.path());
        if self.gguf.is_none() {
            snapshot.require(&[CONFIG_FILE])?;
        }
        if self.has_weights()? {
            return Ok(Overview::of_checkpoint(&path));
        }
        let (description, weights_bytes) = if self.gguf.is_some() {
            let (headers, bytes) = self.gguf_headers()?;
            (Description::of_gguf(&path, headers), Some(bytes))
        } else {
            let is_online =
                Description::of_folder(&path).is_ok() && snapshot.fetch_if_possible(&[QUANTISATION_FILE, INDEX_FILE]);
            let single = if is_online && !snapshot.has(INDEX_FILE) {
                Some(snapshot.size(SINGLE_FILE)?.with_context(|| format!("the hub has no {SINGLE_FILE} for it"))?
                    as usize)
            } else {
                None
            };
            (Description::of_folder(&path), single.or_else(|| indexed_bytes(&path.join(INDEX_FILE))))
        };
        Ok(description.and_then(|description| Overview::of_description(&description, weights_bytes)))
    }

    /// Reads the header of each of the model's GGUF files, and adds up the files' sizes.
    fn gguf_headers(&self) -> Result<(Vec<GgufHeader>, usize)> {
        let (mut headers, mut bytes) = (Vec::new(), 0usize);
        for name in self.weight_files()? {
            let (body, size) = self.snapshot.stream(&name)?;
            headers.push(GgufHeader::read(BufReader::new(body)).context(name)?);
            bytes = bytes.saturating_add(size as usize);
        }
        Ok((headers, bytes))
    }
}
