//! The name of every file and table in a run folder. Users' scripts rely on them, so none may change.

pub const RECORD_FILE: &str = "run.json";
pub const REPORT_FILE: &str = "report.html";
pub const WORDS_FILE: &str = "words.json";
pub const LOG_FILE: &str = "probes.log";
pub const GENERATIONS_FILE: &str = "generations.jsonl";
pub const SWEEP_FILE: &str = "sweep.json";
pub const CORPUS_FILE: &str = "corpus.jsonl";
pub const PRUNING_FILE: &str = "pruning.json";

/// This folder keeps the items, probes and option files that a rerun needs. No probe can have its name.
pub const INPUTS_FOLDER: &str = "_inputs";

/// This folder keeps what a merge needs of a shard.
pub const SHARD_FOLDER: &str = "_shard";

/// This folder keeps what a job needs to resume. It is removed when the job has finished.
pub const PROGRESS_FOLDER: &str = "progress";

/// This file holds the items: as they were read in [`INPUTS_FOLDER`], and tokenised in [`SHARD_FOLDER`].
pub const ITEMS_FILE: &str = "items.jsonl";

/// A score's shard keeps the sums of its items in this file.
pub const TALLIES_FILE: &str = "tallies.jsonl";

/// A sweep's shard says in this file what each row of its ledgers measured.
pub const TARGETS_FILE: &str = "targets.jsonl";

/// The entries that make a folder a recording, whichever engine wrote it.
pub const RECORDING_ENTRIES: [&str; 4] = [RECORD_FILE, GENERATIONS_FILE, "stage-dump", "route-dump"];

// Every job that reads items writes these tables, except that a sweep has no passes.
pub const ITEMS: &str = "items";
pub const PASSES: &str = "passes";

// These are the tables of a score.
pub const TOKENS: &str = "tokens";
pub const CHOICES: &str = "choices";
pub const LABELS: &str = "labels";

// These are the tables of a sweep.
pub const CELLS: &str = "cells";
pub const CELLS_BY_LABEL: &str = "cells_by_label";
pub const CELL_ITEMS: &str = "cell_items";
pub const SETS: &str = "sets";
pub const SETS_BY_LABEL: &str = "sets_by_label";
pub const MATCHED_SETS: &str = "matched_sets";
pub const MATCHED_SETS_BY_LABEL: &str = "matched_sets_by_label";
pub const CONTRASTS: &str = "contrasts";
pub const AGREEMENT: &str = "agreement";

// These are the tables of activation patching.
pub const PATCHES: &str = "patches";
pub const BASELINES: &str = "baselines";
pub const ALIGNMENT: &str = "alignment";

// These are the tables of a comparison.
pub const PROMPTS: &str = "prompts";
pub const FLIPS: &str = "flips";
pub const ROUTES: &str = "routes";
pub const STAGES: &str = "stages";
pub const LAYERS: &str = "layers";

// An explanation has these tables besides those of a comparison.
pub const OWN_ERRORS: &str = "own-errors";
pub const REPAIRS: &str = "repairs";
