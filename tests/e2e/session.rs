//! The library's `Session`, as a program that embeds kengine uses it. The plans come from the binary's own parser.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use kengine_base::{CancelToken, ErrorKind, Reporter, Silent, Unit};
use kengine_store::Destination;
use kengine_store::plan::{InputSource, Plan};
use kengine_study::{Session, compare, explain, patch, prune, record, run, score, sweep};
use serde_json::{Value as Json, json};

use crate::scratch::{Launch, Scratch};

impl Scratch {
    /// A `@` in `line` stands for the scratch folder, which is not this process's working folder.
    pub fn anchored(&self, line: &str) -> Launch {
        self.kengine(&line.replace('@', self.path("").to_str().unwrap()))
    }

    pub fn plan(&self, line: &str) -> Plan {
        let planned: Json = serde_json::from_str(&self.anchored(&format!("plan {line}")).succeeds().stdout).unwrap();
        serde_json::from_value(planned["plan"].clone()).unwrap()
    }

    /// Runs the plan in this process, into the folder `out`.
    pub fn perform(&self, session: &Session, plan: &Plan) -> Result<()> {
        let out = &Destination { out: Some(self.path("out")), force: true, ..Destination::default() };
        match plan {
            Plan::Run(plan) => run::run(session, plan, out, None).map(drop),
            Plan::Score(plan) => score::score(session, plan, out).map(drop),
            Plan::Sweep(plan) => sweep::sweep(session, plan, out).map(drop),
            Plan::Record(plan) => record::record(session, plan, out).map(drop),
            Plan::Compare(plan) => compare::compare(session, plan, out).map(drop),
            Plan::Explain(plan) => explain::explain(session, plan, out).map(drop),
            Plan::Patch(plan) => patch::patch(session, plan, out).map(drop),
            Plan::Prune(plan) => prune::prune(session, plan, out).map(drop),
        }
    }
}

/// Calls its function whenever a job has checked everything and begins to write.
pub struct AtStart<F>(pub F);

impl<F: Fn() + Send + Sync> Reporter for AtStart<F> {
    fn outputs_opened(&self) {
        self.0();
    }
}

fn quiet_session() -> Session {
    Session::new(Arc::new(Silent), CancelToken::default())
}

const SCORE: &str = "score --model @tiny --input @in.jsonl --format jsonl";

#[test]
fn one_loaded_model_serves_every_job_at_any_precision_and_keeps_no_cache() {
    let (scratch, session) = (Scratch::with_reference("tiny"), quiet_session());
    scratch.follow("port", "--precision bf16").succeeds();
    scratch.job("score --input in.jsonl --precision bf16").succeeds();
    let by_command = scratch.table("tokens");
    let lines = [
        "run --model @tiny --input @in.jsonl --max-tokens 3",
        "sweep --model @tiny --input @in.jsonl",
        "record --model @tiny --follow @ref",
        &format!("{SCORE} --precision bf16"),
    ];
    let plans = lines.map(|line| scratch.plan(line));
    let model = session.load(plans[0].model().unwrap()).unwrap();
    // From here on, a job that loaded the model again would fail.
    std::fs::remove_file(scratch.path("tiny/model.safetensors")).unwrap();
    for plan in &plans {
        scratch.perform(&session, plan).unwrap();
        assert_eq!(model.engine().cache_count(), 0);
    }
    assert_eq!(scratch.table("tokens"), by_command);
    scratch.perform(&session, &scratch.plan("explain @ref @port --model @tiny --format jsonl")).unwrap();
    assert!(scratch.table("repairs").len() > 5);
}

#[test]
fn items_given_as_values_score_as_their_file_does() {
    let scratch = Scratch::with_reference("tiny");
    scratch.job("score --input in.jsonl").succeeds();
    let from_file = scratch.table("tokens");
    let mut plan = scratch.plan(SCORE);
    plan.input_mut().unwrap().sources[0].contents =
        InputSource::Values { name: "my items".into(), items: scratch.lines("in.jsonl") };
    scratch.perform(&quiet_session(), &plan).unwrap();
    assert_eq!(scratch.table("tokens"), from_file);
    assert_eq!(scratch.kengine("rerun out").summary()["same"], true);
}

#[test]
fn errors_have_kinds_name_no_flag_and_leave_the_session_usable() {
    let (scratch, session) = (Scratch::with_reference("tiny"), quiet_session());
    scratch.write("bad.jsonl", "{\"input_ids\": [1, 99999]}");
    scratch.write("broken/config.json", "{");
    let looping = "--probe @test.wasm --set test.act=loop --probe-timeout 1";
    let model = session.load(scratch.plan(SCORE).model().unwrap()).unwrap();
    for (line, kind) in [
        (format!("run --model @tiny --input @in.jsonl --max-tokens 6 --ignore-eos {looping}"), ErrorKind::Probe),
        (SCORE.replace("in.jsonl", "bad.jsonl"), ErrorKind::Input),
        (SCORE.replace("tiny", "broken"), ErrorKind::Model),
        (SCORE.replace("in.jsonl", "out/tokens.jsonl"), ErrorKind::Output),
    ] {
        let error = scratch.perform(&session, &scratch.plan(&line)).unwrap_err();
        assert_eq!(ErrorKind::of(&error), kind, "{error:#}");
        assert!(!format!("{error:#}").contains("--"), "{error:#}");
        assert_eq!(model.engine().cache_count(), 0);
        scratch.perform(&session, &scratch.plan(SCORE)).unwrap();
    }

    let token = session.cancel_token().clone();
    let cancelled = session.with_reporter(Arc::new(AtStart(move || token.cancel())));
    let error = scratch.perform(&cancelled, &scratch.plan(SCORE)).unwrap_err();
    assert_eq!(
        (ErrorKind::of(&error), &scratch.json("out/run.json")["finished"]),
        (ErrorKind::Interrupted, &json!(false))
    );
    session.cancel_token().reset();
    scratch.perform(&session, &scratch.plan(SCORE)).unwrap();
}

#[derive(Default)]
struct Steps {
    total: Mutex<u64>,
    reached: Mutex<Vec<u64>>,
}

impl Reporter for Steps {
    fn task_begins(&self, _: &str, unit: Unit, _: u64, total: u64) {
        if matches!(unit, Unit::Tokens | Unit::TokensAtMost) {
            *self.total.lock().unwrap() = total;
            self.reached.lock().unwrap().clear();
        }
    }

    fn task_reaches(&self, done: u64) {
        self.reached.lock().unwrap().push(done);
    }
}

#[test]
fn progress_counts_tokens_and_the_cache_budget_bounds_the_sequences_in_flight() {
    let scratch = Scratch::new();
    scratch.write_lines("in.jsonl", &vec![json!({"input_ids": [5, 9, 20, 31]}); 40]);
    let steps_of = |line: &str| {
        let steps = Arc::new(Steps::default());
        scratch.perform(&quiet_session().with_reporter(steps.clone()), &scratch.plan(line)).unwrap();
        let (total, mut reached) = (*steps.total.lock().unwrap(), steps.reached.lock().unwrap().clone());
        assert!(reached.is_sorted() && reached.last() == Some(&total), "{reached:?}");
        reached.dedup();
        (total, reached.len())
    };
    let run = "run --model @tiny --input @in.jsonl --max-tokens 100 --ignore-eos --format jsonl";
    let (total, roomy) = steps_of(run);
    let generations = scratch.table("generations");
    // All items decode together, so there is a step for each new token.
    assert_eq!((total, roomy), (40 * 104, 100));
    assert!(steps_of(&format!("{run} --cache-mib 1")).1 >= 200);
    assert_eq!(scratch.table("generations"), generations);
    assert_eq!(scratch.json("out/run.json")["plan"]["model"]["cache_bytes"], 1 << 20);
    assert_eq!(steps_of(&format!("{SCORE} --batch-tokens 12")).0, 40 * 3);
}
