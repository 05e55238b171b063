//! Probes, bundles and checks as people read them.

use kengine_base::printable;
use kengine_probe_kit::{BundleDescription, Description, OptionDescription};
use kengine_study::check::Summary;

use crate::terminal::columns;

const README_LINES: usize = 40;

fn hooks(probe: &Description) -> String {
    probe.hooks.iter().map(|hook| format!("{} ({})", hook.hook, hook.access)).collect::<Vec<_>>().join(", ")
}

pub fn brief(probe: &Description) -> String {
    let options: Vec<&str> = probe.options.iter().map(|option| option.name.as_str()).collect();
    format!(
        "{}: {}\n  hooks:   {}\n  options: {}",
        probe.name,
        printable(&probe.about),
        hooks(probe),
        options.join(", ")
    )
}

pub fn full(probe: &Description) -> String {
    let facts = [
        ["can read", &powers(probe, "read")],
        ["can rewrite", &powers(probe, "write")],
        ["source", probe.file.as_deref().unwrap_or("built in")],
        ["sha256", &probe.sha256],
        ["hooks", &hooks(probe)],
        ["row-local", if probe.row_local { "yes" } else { "no" }],
    ]
    .map(|row| row.map(str::to_owned));
    let options: Vec<String> = probe.options.iter().map(|option| usage(&probe.name, option)).collect();
    let options = if options.is_empty() { "It has no options.".into() } else { options.join("\n") };
    format!(
        "{} {}: {}\n\n{}\n\n{options}",
        probe.name,
        printable(&probe.version),
        printable(&probe.about),
        columns(&facts, "<<")
    )
}

fn usage(probe: &str, option: &OptionDescription) -> String {
    let values = if option.choices.is_empty() { option.kind.to_uppercase() } else { option.choices.join("|") };
    let remarks = [
        option.default.as_ref().map(|value| format!(" [default: {value}]")),
        option.preset.as_ref().map(|value| format!(" [preset: {value}]")),
        option.required.then(|| " [required]".into()),
        option.per_item.then(|| " [an item may set it]".into()),
    ];
    let help = option.help.clone() + &remarks.into_iter().flatten().collect::<String>();
    format!("--set {probe}.{}={}\n    {}", option.name, printable(&values), printable(&help))
}

/// What may be written may be read too.
fn powers(probe: &Description, access: &str) -> String {
    let what = |hook: &str| match hook {
        "pass" => "your items' tokens and labels",
        "scores" => "router logits",
        "routing" => "experts and weights",
        "contribution" => "each expert's output",
        "stage" => "all activations",
        _ => "the final logits",
    };
    let hooks = probe.hooks.iter().filter(|hook| access == "read" || hook.access == access);
    let mut all: Vec<&str> = hooks.map(|hook| what(hook.hook)).collect();
    if access == "read" {
        all.extend(probe.hooks.iter().all(|hook| hook.hook != "pass").then_some("your items' tokens"));
        all.extend(
            probe
                .options
                .iter()
                .any(|option| ["file", "recording"].contains(&option.kind))
                .then_some("files that you name"),
        );
    }
    if all.is_empty() { "nothing".into() } else { all.join(", ") }
}

pub fn bundle(bundle: &BundleDescription) -> String {
    let powers = |probe: &Description| {
        format!("{}\n  can read:    {}\n  can rewrite: {}", probe.name, powers(probe, "read"), powers(probe, "write"))
    };
    let mut sections = vec![bundle.probes.iter().map(powers).collect::<Vec<_>>().join("\n")];
    sections.extend(bundle.probes.iter().map(full));
    let files: Vec<_> = bundle.files.iter().map(|(path, bytes)| [path.clone(), format!("{bytes} bytes")]).collect();
    sections.push(format!("The bundle has the sha256 {}, and holds:\n{}", bundle.sha256, columns(&files, "<>")));
    for (path, text) in &bundle.readmes {
        // Behind a bar, so that it cannot pass for our own words.
        let lines: String = text.lines().take(README_LINES).map(|line| format!("\n| {}", printable(line))).collect();
        let more = if text.lines().count() > README_LINES { "\n(--json has the rest)" } else { "" };
        sections.push(format!("{}{lines}{more}", printable(path)));
    }
    sections.join("\n\n")
}

pub fn check(summary: &Summary) -> String {
    let verdict = |differing: &[String], fault: &str| match differing {
        [] => "yes".to_owned(),
        _ => format!("NO: {} {fault}", differing.join(", ")),
    };
    let inert = match (summary.writes, summary.inert) {
        (false, true) => "yes",
        (false, false) => "NO: it only reads, yet the logits changed",
        (true, true) => "it may write, but with these options it left the logits alone",
        (true, false) => "no, and need not be: it writes, and changes the logits",
    };
    let cost = format!(
        "{:.1} µs a token, and {:.1} µs in batches",
        summary.microseconds_per_token, summary.microseconds_per_batched_token
    );
    let rows = [
        ("links", format!("yes, as {}", summary.probes.join(", "))),
        ("is inert", inert.into()),
        ("repeats exactly", verdict(&summary.unrepeated, "changed between two equal runs")),
        ("ignores batching", verdict(&summary.batch_dependent, "changed with --batch-tokens 1")),
        ("costs", cost),
    ];
    format!(
        "{}\n{}",
        columns(&rows.map(|(title, text)| [title.into(), text]), "<<"),
        if summary.passed { "PASS" } else { "FAIL" }
    )
}
