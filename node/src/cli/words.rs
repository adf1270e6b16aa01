//! Tells the flags of `submit` and `run` from the arguments of the script that follows them.

use std::ffi::OsString;

use clap::{Arg, Command};

use super::sbatch_flags::is_only_sbatchs;

/// The words of the command line.
pub(super) struct Words {
    /// These have `--` before a script's arguments, whether or not the user has typed it.
    pub(super) all: Vec<OsString>,
    /// Where the flags of `submit` or `run` begin.
    pub(super) flags_at: usize,
    /// The flags of a job that stand after its script. `sbatch` would give them to the script.
    pub(super) late_flags: Vec<String>,
}

/// The flag that a word names, and whether the next word is that flag's value.
fn flag<'a>(commands: &[&'a Command], word: &str) -> Option<(&'a Arg, bool)> {
    let flags = || commands.iter().flat_map(|command| command.get_arguments());
    let needs_value = |flag: &Arg| {
        flag.get_action().takes_values() && flag.get_num_args().is_none_or(|count| count.min_values() > 0)
    };
    if let Some(long) = word.strip_prefix("--") {
        let name = long.split('=').next()?;
        let is_named = |flag: &&Arg| {
            flag.get_long() == Some(name) || flag.get_all_aliases().is_some_and(|all| all.contains(&name))
        };
        return flags().find(is_named).map(|flag| (flag, name == long && needs_value(flag)));
    }
    let letters = word.strip_prefix('-')?;
    letters.char_indices().find_map(|(at, letter)| {
        let flag = flags().find(|flag| flag.get_short() == Some(letter))?;
        let is_last = at + letter.len_utf8() == letters.len();
        (is_last || needs_value(flag)).then(|| (flag, is_last && needs_value(flag)))
    })
}

impl Words {
    /// As with `sbatch`, what follows the script is its arguments. Only Intertie's own long flags may come first.
    pub(super) fn separate(mut all: Vec<OsString>, top: &Command, of_jobs: impl Fn() -> Command) -> Self {
        let (mut at, mut flags_at, mut late_flags) = (1, 0, Vec::new());
        let (mut job_flags, mut has_file) = (None, false);
        while let Some(word) = all.get(at).map(|word| word.to_string_lossy()).filter(|word| word != "--") {
            let commands: Vec<_> = [top].into_iter().chain(&job_flags).collect();
            let (known, is_flag) = (flag(&commands, &word), word.starts_with('-') && word.len() > 1);
            if has_file {
                let is_own = |flag: &Arg| {
                    word.starts_with("--") && flag.get_long().is_some_and(|long| !is_only_sbatchs(long))
                };
                match known.filter(|(flag, _)| is_own(flag) && !word.starts_with("--job-name")) {
                    Some((flag, _)) if flag.is_global_set() || flag.get_id() == "parse_only" => {}
                    Some(_) => late_flags.extend(word.split('=').next().map(String::from)),
                    None => {
                        all.insert(at, "--".into());
                        break;
                    }
                }
            }
            let skipped = known.is_some_and(|(_, takes_next)| takes_next);
            match &job_flags {
                _ if is_flag => {}
                Some(_) => has_file = true,
                None if word == "submit" || word == "run" => {
                    (job_flags, flags_at) = (Some(of_jobs()), at + 1)
                }
                None => break,
            }
            at += 1 + usize::from(skipped);
        }
        Self { all, flags_at, late_flags }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_script_gets_the_words_after_it_except_for_leading_flags_of_intertie() {
        let cases = [
            ("submit -c 2 -t10 -H a.sh x --cpus 3", "submit -c 2 -t10 -H a.sh -- x --cpus 3"),
            (
                "--dir submit submit a.sh --cpus 3 --json -n 4",
                "--dir submit submit a.sh --cpus 3 --json -- -n 4",
            ),
            ("run --exclusive a.sh --verbose", "run --exclusive a.sh -- --verbose"),
            ("submit a.sh -- x", "submit a.sh -- x"),
            ("submit a.sh x -- y", "submit a.sh -- x -- y"),
            ("submit - x", "submit - -- x"),
            ("run --time 5 -- echo a b", "run --time 5 -- echo a b"),
            ("job show run x", "job show run x"),
        ];
        for (typed, read) in cases {
            let words = super::super::words(format!("intertie {typed}").split(' ').map(Into::into).collect());
            assert_eq!(words.all[1..].join(" ".as_ref()), read);
        }
    }
}
