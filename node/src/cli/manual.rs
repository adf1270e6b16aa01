//! Shell completions and manual pages, from the definition of the commands.

use std::path::Path;

use anyhow::{Context, Result};
use clap::Command;
pub use clap_complete::Shell;

pub fn complete(shell: Shell, mut command: Command) -> Result<()> {
    let (name, mut script) = (command.get_name().to_owned(), Vec::new());
    clap_complete::generate(shell, &mut command, name, &mut script);
    Ok(std::io::Write::write_all(&mut std::io::stdout(), &script)?)
}

/// A page for the program, and one for each command.
pub fn write_pages(command: Command, folder: &Path) -> Result<()> {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    clap_mangen::generate_to(command, folder).with_context(|| format!("cannot write in {}", folder.display()))
}
