//! What a sweep would cost, for the terminal.

use indicatif::DecimalBytes;
use kengine_base::counted;
use kengine_study::sweep::Forecast;

use crate::terminal::columns;

pub fn describe(forecast: &Forecast) -> String {
    let Forecast { method, cells, items, tokens, passes, flops, .. } = *forecast;
    let basis = match forecast.tokens_are {
        "assumed" => ", which are assumed since there is no --input",
        "estimated" => ", at four characters a token since the model has no tokenizer",
        _ => "",
    };
    let bytes = |count: usize| DecimalBytes(count as u64).to_string();
    let weights = forecast.weights_bytes.map_or("the weights".into(), |count| format!("{} of weights", bytes(count)));
    let rows = [
        ["passes".into(), format!("{passes:.1}"), "plain runs over the corpus".into()],
        ["FLOPs".into(), format!("{flops:.2e}"), "in products with the weights".into()],
        ["memory".into(), bytes(forecast.memory_bytes), format!("beside {weights}, which are mapped and need not fit")],
        ["disk".into(), bytes(forecast.disk_bytes), "in the run folder".into()],
    ];
    let alternative = forecast.gradient_passes.map_or(String::new(), |passes| {
        format!("\n\n--method gradient would estimate the same cells for {passes:.1} plain runs.")
    });
    let (ablations, tokens, items) = (counted(cells, "ablation"), counted(tokens, "token"), counted(items, "item"));
    format!(
        "{ablations} by the {method} method, on {tokens} in {items}{basis}. The estimated cost:\n\n{}{alternative}",
        columns(&rows, "<><")
    )
}
