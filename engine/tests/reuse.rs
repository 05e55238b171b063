//! Branch rows, forks and paused passes give the bits of a plain pass.

mod common;

use common::{load, seats};
use kengine_engine::{Batch, CacheId, Context, Device, Model, NoHooks, Precision, SavedState, Seat};

fn model() -> Box<dyn Model> {
    load(Device::Cpu, Precision::F32)
}

fn forward(model: &mut dyn Model, batch: Batch) -> (Vec<Vec<f32>>, Option<SavedState>) {
    let mut rows = Vec::new();
    let state = model.forward(batch, &mut NoHooks, &mut |_, logits| {
        rows.extend(logits.rows().map(<[f32]>::to_vec));
        Ok(())
    });
    (rows, state.unwrap())
}

fn plain(model: &mut dyn Model, seats_of: impl Fn(Context) -> Vec<Seat>) -> (CacheId, Vec<Vec<f32>>) {
    let cache = model.open_cache();
    (cache, forward(model, Batch::new(seats_of(Context::Extend(cache)))).0)
}

#[test]
fn a_branch_sees_the_prefix_and_itself_and_leaves_no_trace() {
    let model = &mut *model();
    let (cache, untouched) = plain(model, |context| seats(0..140, context));
    let positions = [139, 0, 64, 63, 65, 64, 128];
    let mut branches = seats(positions, Context::Branch(cache));
    branches.iter_mut().for_each(|seat| seat.row.token = 9);
    for (position, logits) in positions.into_iter().zip(forward(model, Batch::new(branches)).0) {
        let (_, expected) = plain(model, |context| {
            let mut seats = seats(0..=position, context);
            seats[position as usize].row.token = 9;
            seats
        });
        assert_eq!(logits, expected[position as usize], "position {position}");
    }
    assert_eq!(forward(model, Batch::new(seats(0..140, Context::Branch(cache)))).0, untouched);
}

#[test]
fn a_pass_resumes_at_any_layer() {
    let model = &mut *model();
    let (_, untouched) = plain(model, |context| seats(0..70, context));
    for layer in 0..=3 {
        let context = Context::Extend(model.open_cache());
        let (none, resume) = forward(model, Batch { pause_before: Some(layer), ..Batch::new(seats(0..70, context)) });
        assert!(none.is_empty());
        assert_eq!(forward(model, Batch { resume, ..Batch::new(seats(0..70, context)) }).0, untouched, "layer {layer}");
    }
}

#[test]
fn a_fork_goes_its_own_way_and_leaves_its_source_alone() {
    let model = &mut *model();
    let (cache, untouched) = plain(model, |context| seats(0..140, context));
    for first in [0, 1, 63, 64, 65, 139] {
        let altered = |context| {
            let mut seats = seats(0..150, context);
            seats[first..].iter_mut().for_each(|seat| seat.row.token = (seat.row.token + 1) % 301);
            seats
        };
        let (_, expected) = plain(model, altered);
        let fork = model.fork_cache(cache, first).unwrap();
        let batch = Batch { close: vec![fork], ..Batch::new(altered(Context::Extend(fork)).split_off(first)) };
        assert_eq!(forward(model, batch).0, expected[first..], "from {first}");
        assert!(model.fork_cache(fork, 0).unwrap_err().to_string().contains("closed"));
    }
    assert_eq!(forward(model, Batch::new(seats(0..140, Context::Branch(cache)))).0, untouched);
}

#[test]
fn a_row_out_of_turn_is_refused() {
    let model = &mut *model();
    let (cache, _) = plain(model, |context| seats(0..4, context));
    for (position, context, message) in [
        (5, Context::Extend(cache), "not cached"),
        (5, Context::Branch(cache), "not cached"),
        (3, Context::Extend(cache), "already cached"),
    ] {
        let error =
            model.forward(Batch::new(seats([position], context)), &mut NoHooks, &mut |_, _| Ok(())).unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
}
