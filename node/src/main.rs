use std::process::ExitCode;

fn main() -> ExitCode {
    intertie::local::wrapper_main().unwrap_or_else(intertie::cli::main)
}
