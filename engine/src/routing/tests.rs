use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

use super::*;

fn scores(logits: &[f32], top_k: usize) -> Scores {
    Scores::new(
        RoutingRule::new(logits.len(), top_k, Gate::SoftmaxOfChosen, true).unwrap(),
        Matrix::from_rows(logits.len(), [logits].into_iter()),
    )
}

/// Takes the best that is left, `count` times.
fn naive_best(logits: &[f32], mut left: Vec<u32>, count: usize) -> Vec<u32> {
    left.sort_unstable();
    let mut take_best = |_| {
        let better =
            |best: usize, at: usize| if logits[left[at] as usize] > logits[left[best] as usize] { at } else { best };
        left.remove((0..left.len()).fold(0, better))
    };
    (0..count).map(&mut take_best).collect()
}

#[test]
fn choices_and_weights_match_a_naive_router() {
    let mut random = ChaCha8Rng::seed_from_u64(7);
    let mut below = |limit: usize| random.next_u32() as usize % limit;
    for _ in 0..3000 {
        let experts = 1 + below(40);
        let top_k = 1 + below(experts);
        // Few distinct values, so that ties are common.
        let logits: Vec<f32> = (0..experts).map(|_| [-3.5, -0.0, 0.0, 0.25, 1.0, 60.0][below(6)]).collect();
        let mut free: Vec<u32> = (0..experts as u32).collect();
        let excluded: Vec<u32> = (0..below(experts - top_k + 1)).map(|_| free.remove(below(free.len()))).collect();
        let forced: Vec<u32> = (0..below(top_k + 1)).map(|_| free.remove(below(free.len()))).collect();

        let mut scores = scores(&logits, top_k);
        excluded.iter().for_each(|&expert| scores.exclude(0, expert).unwrap());
        forced.iter().for_each(|&expert| scores.force(0, expert).unwrap());
        let slots: Vec<Slot> = scores.route().slots().iter().flatten().copied().collect();

        let expected = naive_best(&logits, [naive_best(&logits, free, top_k - forced.len()), forced].concat(), top_k);
        assert_eq!(slots.iter().map(|slot| slot.expert).collect::<Vec<_>>(), expected, "{logits:?}");
        let mass = |expert: u32| f64::from(logits[expert as usize]).exp();
        for slot in slots {
            let weight = mass(slot.expert) / expected.iter().map(|&expert| mass(expert)).sum::<f64>();
            assert!((f64::from(slot.weight) - weight).abs() <= 1e-7 * weight, "{logits:?}");
        }
    }
}

#[test]
fn an_expert_in_two_slots_runs_once_with_both_weights() {
    let mut routing = scores(&[0.0; 4], 3).route();
    routing.write(0, &[Some(Slot { expert: 3, weight: 0.5 }), None, Some(Slot { expert: 3, weight: 0.25 })]).unwrap();
    let groups: Vec<_> = routing.groups().into_iter().map(|group| (group.expert, group.rows, group.weights)).collect();
    assert_eq!(groups, [(3, vec![0], vec![0.75])]);
    routing.select(0, &[None; 3]).unwrap();
    assert!(routing.groups().is_empty());
}

#[test]
fn impossible_edits_are_refused() {
    let message = |outcome: Result<()>| outcome.unwrap_err().to_string();
    let mut scores = scores(&[0.0; 3], 2);
    scores.exclude(0, 1).unwrap();
    assert!(message(scores.force(0, 1)).contains("is excluded"));
    assert!(message(scores.force(1, 0)).contains("row 1 does not exist"));
    assert!(message(scores.clone().exclude(0, 2)).contains("leaves 1 experts"));
    let mut routing = scores.route();
    assert!(message(routing.select(0, &[Some(0), Some(1)])).contains("is excluded"));
    assert!(message(routing.select(0, &[Some(0), Some(3)])).contains("expert 3 does not exist"));
    assert!(message(routing.select(0, &[Some(0)])).contains("has 2 slots"));
}

fn biased(gate: Gate, logits: &[f32], bias: &[f32], top_k: usize) -> Scores {
    let mut scores = scores(logits, top_k);
    scores.rule = RoutingRule { gate, renormalises: false, bias: bias.into(), ..scores.rule };
    scores
}

#[test]
fn a_bias_decides_the_choice_at_full_precision_and_stays_out_of_the_weight() {
    for gate in [Gate::BiasBeforeSigmoid, Gate::BiasAfterSigmoid] {
        // In bf16 both are 7, and the tie would go to expert 0.
        assert_eq!(biased(gate, &[0.0; 2], &[7.0, 7.01], 1).route().slots(), [Some(Slot { expert: 1, weight: 0.5 })]);
    }
}

#[test]
fn a_rejected_group_loses_even_to_negative_scores() {
    let mut scores = biased(Gate::BiasAfterSigmoid, &[0.0; 6], &[-1.0, -9.0, -9.0, -3.0, -2.0, -8.0], 2);
    scores.rule.limit_to_groups(2, 1).unwrap();
    assert_eq!(scores.chosen(0).collect::<Vec<_>>(), [4, 3]);
    // Expert 0 was not chosen, and yet taking 3 away hands the choice to its group.
    scores.exclude(0, 3).unwrap();
    assert_eq!(scores.chosen(0).collect::<Vec<_>>(), [0, 1]);
    [0, 1, 4].into_iter().for_each(|expert| scores.exclude(0, expert).unwrap());
    let row = crate::Row { pass: 0, item: 0, position: 0, token: 0 };
    assert!(scores.route_with(&mut crate::NoHooks, 0, &[row]).unwrap_err().to_string().contains("fewer than 2"));
}

#[test]
fn only_a_chosen_expert_or_a_bystander_changes_a_row_by_its_absence() {
    let mut random = ChaCha8Rng::seed_from_u64(11);
    let mut changed_by_bystanders = 0;
    for gate in [Gate::BiasAfterSigmoid, Gate::Softmax].repeat(300) {
        let [logits, bias] = [0; 2].map(|_| Vec::from_iter((0..16).map(|_| (random.next_u32() % 7) as f32 / 4.0)));
        let mut scores = biased(gate, &logits, &bias, 2);
        scores.rule.renormalises = true;
        scores.rule.limit_to_groups(4, 2).unwrap();
        let routing = scores.route();
        for expert in (0..16).filter(|&expert| routing.scores().chosen(0).all(|own| own != expert)) {
            let changes = !routing.without(0, expert).unwrap().iter().eq(routing.slots().iter().flatten());
            assert!(!changes || routing.bystanders(0).unwrap().contains(&expert), "{logits:?} {bias:?} {expert}");
            changed_by_bystanders += usize::from(changes);
        }
    }
    assert!(changed_by_bystanders > 20, "{changed_by_bystanders}");
}
