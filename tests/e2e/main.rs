//! Tests of the real binary. Expected values come from `tests/oracle`, which runs transformers.

/// Runs these tests of a module once more, on the GPU backend.
macro_rules! also_on_gpu {
    ($($test:ident),* $(,)?) => {
        mod on_gpu {$(
            #[test]
            fn $test() {
                crate::scratch::ON_GPU.set(true);
                super::$test();
            }
        )*}
    };
}

mod ablate;
mod against;
mod bad_checkpoints;
mod bad_input;
mod bundles;
mod chats;
mod compare;
mod contrasts;
mod corpus;
mod data_sets;
mod devices;
mod dry_run;
mod estimates;
mod explain;
mod families;
mod fixtures;
mod foreign;
mod formats;
mod generation;
mod gguf;
mod gradients;
mod granite;
#[cfg(unix)]
mod guard;
mod hooks;
mod hub;
mod inputs;
mod inspect;
mod large_inputs;
mod layers;
mod llama_cpp;
mod mock;
mod multimodal;
mod outputs;
mod playback;
mod precision;
mod probe_check;
mod probe_options;
mod prune;
mod published;
mod record;
mod recordings;
mod recurrent;
mod registry;
mod report;
mod rerun;
mod resume;
mod rounds;
mod same_bits;
mod sandbox;
mod score;
mod scratch;
mod session;
mod shards;
mod shipped_probes;
#[cfg(unix)]
mod signals;
mod stored;
mod super_experts;
mod sweep;
mod tiktoken;
#[cfg(unix)]
mod weights;
