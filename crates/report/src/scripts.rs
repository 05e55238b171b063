//! The page's scripts. Each is an ES module, which the others import as `#page/PATH`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, Value as Json, json};

macro_rules! modules {
    ($($path:literal,)*) => { &[$(($path, include_str!(concat!("page/", $path)))),*] };
}

const MODULES: &[(&str, &str)] = modules![
    "base/address.js",
    "base/blocks.js",
    "base/controls.js",
    "base/dom.js",
    "base/download.js",
    "base/fitting.js",
    "base/format.js",
    "base/numbers.js",
    "charts/chart.js",
    "charts/colours.js",
    "charts/grid.js",
    "charts/heat-map.js",
    "charts/layers.js",
    "charts/legend.js",
    "charts/save.js",
    "charts/scales.js",
    "charts/style.js",
    "charts/tooltip.js",
    "compare/cause.js",
    "compare/layers.js",
    "compare/sections.js",
    "compare/verdict.js",
    "data/packed.js",
    "data/report.js",
    "data/table.js",
    "data/vocabulary.js",
    "generations.js",
    "main.js",
    "navigation.js",
    "patch/map.js",
    "patch/sections.js",
    "prune.js",
    "routes/details.js",
    "routes/dump.js",
    "routes/sections.js",
    "score/costs.js",
    "score/figures.js",
    "score/sections.js",
    "sweep/causal-map.js",
    "sweep/contrasts.js",
    "sweep/detail.js",
    "sweep/figures.js",
    "sweep/frequency.js",
    "sweep/map.js",
    "sweep/rankings.js",
    "sweep/sections.js",
    "sweep/selection.js",
    "sweep/sets.js",
    "tables/columns.js",
    "tables/copy.js",
    "tables/sorting.js",
    "tables/stored.js",
    "tables/view.js",
    "text/reader.js",
    "text/search.js",
    "text/tokens.js",
    "vendor/library.js",
];

/// Returns an import map that holds every module in a `data:` URL. So the page stays one file, and needs no bundler.
pub(crate) fn import_map() -> Json {
    let entry = |(path, source): &(&str, &str)| {
        // The comment names the module in a browser's debugger and in stack traces.
        let encoded = STANDARD.encode(format!("{source}//# sourceURL=page/{path}"));
        (format!("#page/{path}"), format!("data:text/javascript;base64,{encoded}").into())
    };
    json!({"imports": MODULES.iter().map(entry).collect::<Map<_, _>>()})
}
