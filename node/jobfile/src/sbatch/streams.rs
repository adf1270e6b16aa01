//! The files that a script names for its streams.

use intertie_slurm_syntax::series::Streams;

use super::component::ComponentOptions;
use super::notes::Mistake;
use crate::text;

pub(super) fn read(given: &ComponentOptions, is_command: bool, is_array: bool) -> Result<Streams, Mistake> {
    let file = |name: &str| {
        if name.eq_ignore_ascii_case("none") { "/dev/null".into() } else { text::readable(name) }
    };
    let [input, output, error] = ["input", "output", "error"]
        .map(|option| given.text(option).filter(|name| !name.is_empty()).map(file));
    let usual = if is_array { "slurm-%A_%a.out" } else { "slurm-%j.out" };
    // sbatch looks only at the first letter.
    let append = given.value("open-mode", |mode| match mode.chars().next() {
        Some('a' | 'A') => Ok(true),
        Some('t' | 'T') => Ok(false),
        _ => Err("write append or truncate"),
    })?;
    Ok(Streams {
        input,
        output: output.or((!is_command).then(|| usual.into())),
        error,
        append: append == Some(true),
    })
}
