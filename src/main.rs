//! The `kengine` binary. The Python package's command of that name calls the same function.

use std::process::ExitCode;

fn main() -> ExitCode {
    kengine::main(std::env::args_os().collect(), None).into()
}
