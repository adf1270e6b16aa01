//! Runs real wrappers and sandboxes. This program is their binary too, so it has no test harness, which would start
//! threads first. Arguments select tests by a part of their names. `speed` is a measurement, and runs only if it is named.

mod bundles;
mod rig;

use std::process::ExitCode;

fn main() -> ExitCode {
    if let Some(code) = intertie_runner::main(|_, _, _, _| anyhow::bail!("these tests stage nothing")) {
        return code;
    }
    let (flags, wanted): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|word| word.starts_with('-'));
    let has = |flag: &str| flags.iter().any(|given| given == flag);
    if wanted == ["speed"] {
        bundles::speed();
        return ExitCode::SUCCESS;
    }
    for (name, test) in bundles::ALL.iter().filter(|_| !has("--ignored")) {
        if has("--list") {
            println!("{name}: test");
        } else if wanted.is_empty() || wanted.iter().any(|part| name.contains(part)) {
            test();
            println!("test {name} ... ok");
        }
    }
    ExitCode::SUCCESS
}
