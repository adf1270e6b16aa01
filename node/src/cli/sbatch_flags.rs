//! The options of `sbatch` as flags of `submit`, `run` and `explain`. The everyday ones are shown in the help.

use clap::{Arg, ArgAction, ArgMatches, Command};
use intertie_slurm_syntax::options::{Entry, Given, Kind, SBATCH};

/// Intertie has flags of its own by these names, which [`super::asked`] passes on where Slurm needs them.
const OWN: [&str; 9] =
    ["constraint", "gpus", "help", "job-name", "reservation", "time", "version", "usage", "autocomplete"];

/// For each option that the help shows: its name, the name of its value, and what it does.
const SHOWN: [(&str, &str, &str); 16] = [
    ("account", "NAME", "The account in the home Slurm"),
    (
        "array",
        "INDICES",
        "Run it once for each of these indices, such as 1-100, 0-15:4, or 1-100%8 for 8 at once",
    ),
    ("begin", "TIME", "Do not start before then, such as now+1hour or 16:00"),
    ("cpus-per-task", "N", "CPUs for each task"),
    (
        "dependency",
        "LIST",
        "Wait for other jobs, such as afterok:ID, afterany:ID, afternotok:ID, aftercorr:ARRAY or singleton",
    ),
    ("error", "FILE", "The file for standard error [default: that for standard output]"),
    ("hold", "", "Do not start until `intertie job release`"),
    ("input", "FILE", "The file for standard input; sbatch calls this --input"),
    ("mem", "SIZE", "Memory on each node, such as 4G"),
    ("nodes", "N", "Nodes to spread the CPUs, memory and GPUs over evenly [default: 1]"),
    ("ntasks", "N", "The number of tasks"),
    (
        "output",
        "FILE",
        "The file for standard output; sbatch calls this --output [default for a script: slurm-%j.out]",
    ),
    ("partition", "NAME", "The partition of the home Slurm, for a home-bound script"),
    ("signal", "[B:]SIGNAL[@SECONDS]", "Send a signal so long before the time limit"),
    ("wait", "", "Return only when the job is over, and with its exit status"),
    ("wrap", "COMMAND", "Make a script of this shell command"),
];

#[derive(Clone, Default)]
pub(super) struct SbatchFlags(pub(super) Vec<Given>);

fn entries() -> impl Iterator<Item = Entry> {
    SBATCH.entries().filter(|entry| !OWN.contains(&entry.name))
}

/// Intertie's --input and --output name files that travel, so the streams have other long names here.
fn long_name(entry: &Entry) -> &'static str {
    match entry.name {
        "input" => "stdin",
        "output" => "stdout",
        name => name,
    }
}

/// Whether the flag is one of these, and was not one of Intertie's own before it took sbatch's.
pub(super) fn is_only_sbatchs(long: &str) -> bool {
    !["array", "mem", "nodes"].contains(&long) && entries().any(|entry| long_name(&entry) == long)
}

fn flag(entry: Entry) -> Arg {
    let flag = Arg::new(long_name(&entry)).long(long_name(&entry)).short(entry.letter);
    let flag = match (entry.kind, entry.name) {
        (Kind::Flag, _) => flag.action(ArgAction::Set).num_args(0).default_missing_value(""),
        (Kind::OptionalValue, _) => flag.num_args(0..=1).require_equals(true).default_missing_value(""),
        (Kind::Value, "array") => flag.value_parser(indices),
        (Kind::Value, "nodes") => flag.value_parser(nodes),
        (Kind::Value, "mem") => flag.value_parser(size),
        (Kind::Value, _) => flag,
    };
    match SHOWN.iter().find(|(name, ..)| *name == entry.name) {
        Some((_, "", help)) => flag.help(help).help_heading("As for sbatch"),
        Some((_, value, help)) => flag.value_name(value).help(help).help_heading("As for sbatch"),
        None => flag.hide(true),
    }
}

fn indices(text: &str) -> Result<String, String> {
    intertie_slurm_syntax::array::read(text).map(|_| text.into())
}

fn nodes(text: &str) -> Result<String, &'static str> {
    let least = text.split(['-', ',']).next().and_then(|least| least.trim().parse::<u32>().ok());
    least
        .filter(|least| *least > 0)
        .map(|_| text.trim().into())
        .ok_or("write a number from 1 up, or a range such as 2-4")
}

/// Takes a size in any of Intertie's spellings, and gives Slurm's.
fn size(text: &str) -> Result<String, String> {
    let size = text.parse::<intertie_protocol::Size>().map_err(|error| error.to_string());
    if text.trim() == "0" {
        Ok("0".into())
    } else {
        size.map(|size| format!("{}M", size.0.div_ceil(1 << 20)))
    }
}

impl SbatchFlags {
    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().rfind(|given| given.name == name).map(|given| given.value.as_str())
    }
}

impl clap::Args for SbatchFlags {
    fn augment_args(command: Command) -> Command {
        command.args(entries().map(flag)).args_override_self(true)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for SbatchFlags {
    /// Keeps the order in which they were typed, since the later of two that disagree wins.
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |entry: Entry| {
            let value = matches.get_one::<String>(long_name(&entry))?.clone();
            let name = intertie_slurm_syntax::options::usual_name(entry.name).into();
            Some((matches.index_of(long_name(&entry)), Given { name, value }))
        };
        let mut all: Vec<_> = entries().filter_map(given).collect();
        all.sort_by_key(|(place, _)| *place);
        Ok(Self(all.into_iter().map(|(_, given)| given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}
