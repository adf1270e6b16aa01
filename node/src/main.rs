use std::process::ExitCode;

fn main() -> ExitCode {
    intertie_runner::main(intertie::cli::stage).unwrap_or_else(intertie::cli::main)
}
