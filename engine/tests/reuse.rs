//! Branch rows, forks and paused passes give the bits of a plain pass.

mod common;

use common::{load, rows};
use kengine_engine::{Batch, BatchRow, Cache, Context, Model, NoHooks, Precisions, SavedState};

fn model() -> Box<dyn Model> {
    load("tiny")
}

/// Calls `check` with a model that only attends, and with models of each kind of recurrent layer.
fn each_mixer(check: impl Fn(&dyn Model)) {
    for name in ["tiny", "qwen3_5_moe", "qwen3_next", "nemotron_h", "granitemoehybrid"] {
        check(&*load(name));
    }
}

fn batch(rows: Vec<BatchRow>) -> Batch {
    Batch::new(rows, Precisions::F32)
}

fn forward(model: &dyn Model, batch: Batch) -> (Vec<Vec<f32>>, Option<SavedState>) {
    let mut rows = Vec::new();
    let state = model.forward(batch, &mut NoHooks, &mut |_, logits| {
        rows.extend(logits.to_host()?.rows().map(<[f32]>::to_vec));
        Ok(())
    });
    (rows, state.unwrap())
}

fn plain(model: &dyn Model, rows_of: impl Fn(Context) -> Vec<BatchRow>) -> (Cache, Vec<Vec<f32>>) {
    let cache = model.open_cache_with_history();
    let logits = forward(model, batch(rows_of(Context::Extend(cache.id())))).0;
    (cache, logits)
}

#[test]
fn a_branch_sees_the_prefix_and_itself_and_leaves_no_trace() {
    each_mixer(|model| {
        let (cache, untouched) = plain(model, |context| rows(0..140, context));
        let positions = [139, 0, 64, 63, 65, 64, 128, 2, 140];
        let mut branches = rows(positions, Context::Branch(cache.id()));
        branches.iter_mut().for_each(|entry| entry.row.token = 9);
        for (position, logits) in positions.into_iter().zip(forward(model, batch(branches)).0) {
            let (_, expected) = plain(model, |context| {
                let mut rows = rows(0..=position, context);
                rows[position as usize].row.token = 9;
                rows
            });
            assert_eq!(logits, expected[position as usize], "position {position}");
        }
        assert_eq!(forward(model, batch(rows(0..140, Context::Branch(cache.id())))).0, untouched);
    });
}

#[test]
fn a_pass_resumes_at_any_layer() {
    each_mixer(|model| {
        let (_, untouched) = plain(model, |context| rows(0..70, context));
        for layer in 0..=3 {
            let cache = model.open_cache();
            let context = Context::Extend(cache.id());
            let (none, resume) = forward(model, Batch { pause_before: Some(layer), ..batch(rows(0..70, context)) });
            assert!(none.is_empty());
            assert_eq!(forward(model, Batch { resume, ..batch(rows(0..70, context)) }).0, untouched, "layer {layer}");
        }
    });
}

#[test]
fn a_fork_goes_its_own_way_and_leaves_its_source_alone() {
    each_mixer(|model| {
        let (cache, untouched) = plain(model, |context| rows(0..140, context));
        for first in [0, 1, 63, 64, 65, 139, 140] {
            let altered = |context| {
                let mut rows = rows(0..150, context);
                rows[first..].iter_mut().for_each(|entry| entry.row.token = (entry.row.token + 1) % 53);
                rows
            };
            let (_, expected) = plain(model, altered);
            let fork = model.fork_cache(cache.id(), first).unwrap();
            let closing =
                Batch { close: vec![fork.id()], ..batch(altered(Context::Extend(fork.id())).split_off(first)) };
            assert_eq!(forward(model, closing).0, expected[first..], "from {first}");
            assert!(model.fork_cache(fork.id(), 0).err().unwrap().to_string().contains("closed"));
        }
        assert_eq!(forward(model, batch(rows(0..140, Context::Branch(cache.id())))).0, untouched);
    });
}

#[test]
fn a_row_out_of_turn_is_refused() {
    let model = &*model();
    let (cache, _) = plain(model, |context| rows(0..4, context));
    for (position, context, message) in [
        (5, Context::Extend(cache.id()), "not cached"),
        (5, Context::Branch(cache.id()), "not cached"),
        (3, Context::Extend(cache.id()), "already cached"),
    ] {
        let error = model.forward(batch(rows([position], context)), &mut NoHooks, &mut |_, _| Ok(())).unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
}

#[test]
fn a_cache_is_freed_on_drop_and_a_fork_outlives_its_source() {
    each_mixer(|model| {
        let (cache, untouched) = plain(model, |context| rows(0..70, context));
        let fork = model.fork_cache(cache.id(), 66).unwrap();
        assert_eq!(model.cache_count(), 2);
        drop(cache);
        assert_eq!(model.cache_count(), 1);
        assert_eq!(forward(model, batch(rows(66..70, Context::Extend(fork.id())))).0, untouched[66..]);
        drop(fork);
        assert_eq!(model.cache_count(), 0);
    });
}

#[test]
fn a_recurrent_cache_without_history_cannot_go_back() {
    let model = &*load("qwen3_next");
    let ((_, untouched), cache) = (plain(model, |context| rows(0..71, context)), model.open_cache());
    forward(model, batch(rows(0..70, Context::Extend(cache.id()))));
    assert_eq!(forward(model, batch(rows([70], Context::Branch(cache.id())))).0, untouched[70..]);
    assert!(model.fork_cache(cache.id(), 69).err().unwrap().to_string().contains("no history"));
    let back = model.forward(batch(rows([3], Context::Branch(cache.id()))), &mut NoHooks, &mut |_, _| Ok(()));
    assert!(back.unwrap_err().to_string().contains("no history"));
}

#[test]
fn precision_belongs_to_the_batch() {
    let model = &*model();
    let logits = |precisions: &str| {
        let cache = model.open_cache();
        forward(model, Batch::new(rows(0..9, Context::Extend(cache.id())), precisions.parse().unwrap())).0
    };
    let (exact, rounded) = (logits("f32"), logits("bf16"));
    assert!(rounded.iter().flatten().all(|logit| logit.to_bits() & 0xffff == 0) && rounded != exact);
    assert_eq!(logits("f32"), exact);
}
