use std::process::ExitCode;

fn main() -> ExitCode {
    intertie_runner::main().unwrap_or_else(intertie::cli::main)
}
