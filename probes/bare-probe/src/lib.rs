//! A test probe without the SDK. Like a probe in C or Python, it exports only the hook that it uses.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use exports::kengine::probe::{lifecycle, routing_hook};
use kengine::probe::host::{Routing, Setup};
use kengine::probe::output::log;
use kengine::probe::types::{Access, HookUse, Manifest};

wit_bindgen::generate!({
    path: "../../wit/v0.1.0",
    inline: "package test:bare; world bare { include kengine:probe/base@0.1.0; export kengine:probe/routing-hook@0.1.0; }",
    world: "test:bare/bare",
    generate_all,
});

static ROWS: AtomicU32 = AtomicU32::new(0);

struct Bare;

impl lifecycle::Guest for Bare {
    fn describe() -> Manifest {
        Manifest {
            name: "bare".into(),
            version: "1".into(),
            about: "Counts routed rows".into(),
            options: Vec::new(),
            hooks: vec![HookUse { hook: "routing".into(), access: Access::Read }],
            row_local: false,
        }
    }

    fn configure(setup: &Setup) -> Result<(), String> {
        setup.subscribe_routing(None, Access::Read)
    }

    fn finish() -> Result<(), String> {
        log(&format!("{} rows were routed", ROWS.load(Relaxed)));
        Ok(())
    }
}

impl routing_hook::Guest for Bare {
    fn on_routing(_layer: u32, routing: &Routing) -> Result<(), String> {
        ROWS.fetch_add(routing.row_count(), Relaxed);
        Ok(())
    }
}

export!(Bare);
