//! Every fuzz target, in one program because linking is slow. `INTERTIE_FUZZ_TARGET` chooses one.

#![no_main]

/// The testnet is a program and no library, so its readers of logs are compiled in from their source.
#[path = "../../src"]
#[expect(dead_code, reason = "only reading and cleaning are fuzzed")]
mod testnet {
    pub(crate) mod workload;
}

use std::sync::LazyLock;

use intertie::fuzzing;
use intertie_protocol::Span;

static TARGET: LazyLock<fn(&[u8])> =
    LazyLock::new(|| match std::env::var("INTERTIE_FUZZ_TARGET").unwrap_or_default().as_str() {
        "wire" => fuzzing::wire,
        "document" => fuzzing::document,
        "invitation" => fuzzing::invitation,
        "contract" => fuzzing::contract,
        "ledger" => fuzzing::ledger,
        "jsdl" | "sbatch" => fuzzing::job_file,
        "swf" | "sacct" => log,
        "manifest" => fuzzing::manifest,
        "ganglia" => fuzzing::ganglia,
        other => {
            eprintln!("INTERTIE_FUZZ_TARGET is {other:?}, which is no target; see docs/development/fuzzing.md");
            std::process::exit(2)
        }
    });

fn log(bytes: &[u8]) {
    if let Ok(log) = testnet::workload::Log::parse(bytes) {
        log.clean(64, Span::ZERO, Span(u64::MAX)).scale_to(0.8, 64);
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));
