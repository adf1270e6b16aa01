use std::process::ExitCode;

fn main() -> ExitCode {
    intertie::wrapper::main().unwrap_or_else(intertie::cli::main)
}
