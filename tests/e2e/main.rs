//! Tests of the real binary. Expected values come from `tests/oracle`, which runs transformers.

mod bad_checkpoints;
mod bad_input;
mod fixtures;
mod generation;
mod granite;
mod hooks;
mod hub;
mod outputs;
mod probe_options;
mod same_bits;
mod sandbox;
mod scratch;
