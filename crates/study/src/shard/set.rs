//! Checks that some folders are all the shards of one job.

use anyhow::{Context, Result, bail, ensure};
use kengine_base::setting::{
    AGAINST, AUDIT, BATCH_TOKENS, BY, CONFIRM, DRAWS, EXPERTS, FORCE, FORMAT, LAYERS, METHOD, MODE, PROXIES_ONLY,
    RANDOM_SETS, REPLACEMENT, SAMPLES, SCOPE, SEED, SHARD, TOGETHER,
};
use kengine_engine::Device;
use kengine_store::plan::{Design, Plan, Shard};
use kengine_store::{ProbeRecord, RunRecord, ShardRecord, StoredRun};
use serde_json::{Value as Json, json};

/// Fails unless the run is a shard that is complete and has arrived whole.
fn check(run: &StoredRun) -> Result<Shard> {
    let name = run.folder.display();
    let record = run.record.shard.as_ref().filter(|record| record.shard.check().is_ok());
    let record = record.with_context(|| format!("{name} is no shard: it was not run with {SHARD}"))?;
    ensure!(record.format_version <= ShardRecord::FORMAT_VERSION, "a later kengine wrote {name}");
    ensure!(run.record.finished, "the shard in {name} is unfinished: run its command again, with {FORCE}");
    let found = run.file_sizes()?;
    if let Some((file, _)) = record.files.iter().find(|&(file, size)| found.get(file) != Some(size)) {
        bail!("{} is missing or has changed: copy the shard again", run.folder.join(file).display());
    }
    Ok(record.shard)
}

/// Lists all that a shard's results depend on, each under the name that an error gives it. Paths are left out.
fn settings(run: &StoredRun, shard: Shard) -> Result<Vec<(String, Json)>> {
    let (record, plan) = (&run.record, run.plan()?);
    let model = plan.model().zip(record.model.as_ref());
    let (model, identity) = model.with_context(|| format!("{} records no model", run.folder.display()))?;
    let stated = |record: &RunRecord| json!([record.precision, record.scoring, record.sweep]);
    ensure!(
        stated(record) == stated(&RunRecord::new(plan.clone())),
        "{}: its plan is not what the rest of its record says that it ran",
        run.folder.display()
    );
    // A record without a kernel is from a release whose GPU backend depended on the shape of its batches.
    let depends_on_batches = record.kernel.is_none();
    let uses_bf16_products =
        model.precision != kengine_engine::Precisions::F32 && record.kernel.as_deref() == Some("avx512-bf16");
    let mut settings = vec![
        ("job".to_owned(), json!(record.job)),
        ("number of shards".into(), json!(shard.count)),
        ("version of kengine".into(), json!(record.kengine_version)),
        ("model".into(), json!([identity.config_sha256, identity.weights_fingerprint])),
        ("precision".into(), json!(model.precision)),
        ("device".into(), if let Device::Cuda(_) = model.device { json!("cuda") } else { json!(model.device) }),
        ("kernel".into(), json!(uses_bf16_products)),
        (BATCH_TOKENS.to_string(), json!(depends_on_batches.then_some(model.batch_tokens))),
        ("input".into(), json!([record.shard.as_ref().map(|shard| &shard.items_sha256)])),
        (FORMAT.to_string(), json!(plan.format())),
    ];
    match plan {
        Plan::Score(plan) => settings.extend([
            (BY.to_string(), json!(plan.by)),
            ("probes or their options".into(), record.probes.iter().map(with_options).collect()),
            (SEED.to_string(), json!(plan.seed)),
            (
                AGAINST.to_string(),
                json!([record.against.as_ref().map(|model| [&model.config_sha256, &model.weights_fingerprint])]),
            ),
        ]),
        Plan::Sweep(plan) => {
            // A sweep's own probes get their options from its design, so only their code is compared.
            let probes = record.probes.iter().map(|probe| probe.sha256.as_str()).collect();
            settings.extend([(BY.to_string(), json!(plan.by)), ("probes or their options".into(), probes)]);
            settings.extend(design_settings(&plan.design));
            // The fingerprint only samples the weights, but the NLL depends on every weight that the corpus uses.
            // The shards of a gradient sweep have different items, and so cannot be compared in this way.
            let nll = if !depends_on_batches && !plan.design.is_estimate() {
                record.findings()["untouched_nll"].take()
            } else {
                Json::Null
            };
            settings.push(("untouched NLL, and so their weights".into(), nll));
        }
        _ => bail!("only a sweep or a score has shards"),
    }
    Ok(settings)
}

/// Describes a probe with its options. A file is known by its digest, since each machine may have it under another
/// name.
fn with_options(probe: &ProbeRecord) -> Json {
    let options = probe.options.iter().map(|(key, value)| (key.clone(), value.get("sha256").unwrap_or(value).clone()));
    json!([probe.name, probe.sha256, options.collect::<Json>()])
}

fn design_settings(design: &Design) -> [(String, Json); 15] {
    let Design {
        mode,
        scope,
        layers,
        experts,
        replacement,
        samples,
        confirm,
        together,
        random_sets,
        proxies_only,
        seed,
        method,
        draws,
        audit,
        matched_sets,
    } = design;
    [
        (MODE.to_string(), json!(mode)),
        (SCOPE.to_string(), json!(scope)),
        (LAYERS.to_string(), json!(layers)),
        (EXPERTS.to_string(), json!(experts)),
        (REPLACEMENT.to_string(), json!(replacement)),
        (SAMPLES.to_string(), json!(samples)),
        (CONFIRM.to_string(), json!(confirm)),
        (TOGETHER.to_string(), json!(together)),
        (RANDOM_SETS.to_string(), json!(random_sets)),
        (PROXIES_ONLY.to_string(), json!(proxies_only)),
        (SEED.to_string(), json!(seed)),
        (METHOD.to_string(), json!(method)),
        (DRAWS.to_string(), json!(draws)),
        (AUDIT.to_string(), json!(audit)),
        ("number of matched sets".into(), json!(matched_sets)),
    ]
}

/// Checks that `runs` are all the shards of one job, and returns them in order. The result is never empty.
pub(crate) fn check_and_sort(runs: &[StoredRun]) -> Result<Vec<StoredRun>> {
    let mut parts: Vec<(Shard, &StoredRun)> = runs.iter().map(|run| Ok((check(run)?, run))).collect::<Result<_>>()?;
    parts.sort_by_key(|(shard, _)| shard.index);
    let &(first_shard, first) = parts.first().context("name the shards' folders")?;
    let (wanted, count) = (settings(first, first_shard)?, first_shard.count);
    for &[(shard_before, before), (shard, run)] in parts.array_windows() {
        if let Some(((what, ours), (_, theirs))) =
            wanted.iter().zip(settings(run, shard)?).find(|(ours, theirs)| *ours != theirs)
        {
            let values =
                if ours.is_array() || ours.is_boolean() { String::new() } else { format!(" ({ours} and {theirs})") };
            let [one, other] = [first, run].map(|run| run.folder.display());
            bail!("{one} and {other} are not shards of one job: they differ in their {what}{values}");
        }
        let (index, [one, other]) = (shard.index, [before, run].map(|run| run.folder.display()));
        ensure!(shard_before.index != index, "shard {index}/{count} is repeated: it is in {one} and in {other}");
    }
    let missing = (0..count).filter(|index| parts.binary_search_by_key(index, |(shard, _)| shard.index).is_err());
    let named: Vec<String> = missing.take(20).map(|index| format!("{index}/{count}")).collect();
    ensure!(named.is_empty(), "{} of {count} shards are missing: {}", count - parts.len(), named.join(", "));
    Ok(parts.into_iter().map(|(_, run)| run.clone()).collect())
}
