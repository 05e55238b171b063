//! Tests of the real binary. Expected values come from `tests/oracle`, which runs transformers.

mod ablate;
mod bad_checkpoints;
mod bad_input;
mod corpus;
mod fixtures;
mod generation;
mod granite;
mod hooks;
mod hub;
mod outputs;
mod probe_options;
mod prune;
mod resume;
mod same_bits;
mod sandbox;
mod score;
mod scratch;
mod sweep;
