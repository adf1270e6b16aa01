//! What becomes of each sbatch option when the script does not go to Slurm itself.

use intertie_slurm_syntax::options::SBATCH;
use intertie_slurm_syntax::text::quoted;

use super::component::ComponentOptions;
use super::notes::{EVERY_WAY, MOST_NOTES, Notes, Place, WITHOUT_SLURM};
use crate::{Way, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Treatment {
    /// Intertie does what the option asks. The code that reads it refuses any value that cannot be honoured.
    Honoured,
    /// The option means something only on the command line, and sbatch too passes over it in a script.
    CommandLineOnly,
    /// The option is passed on when a portable job runs in the home Slurm. Elsewhere it is harmless to skip.
    PassedOn,
    /// The option counts towards the job's tasks as in sbatch, but the layout of the node is not promised.
    Counted,
    /// The result of the job is the same without the option, for the reason that is given.
    Skipped(&'static str),
    /// Only Slurm can honour the option, for the reason that is given.
    Refused(&'static str),
    /// The option is refused even beside Slurm, with the advice that is given.
    AlwaysRefused(&'static str),
}

use Treatment::*;

const TREATMENTS: &[(Treatment, &str)] = &[
    (
        Honoured,
        "array begin chdir constraint cpus-per-gpu cpus-per-task dependency error exclusive export gpus gpus-per-node gpus-per-socket \
         gpus-per-task gres hold ignore-pbs input job-name mem mem-per-cpu mem-per-gpu mincpus no-requeue nodes ntasks \
         ntasks-per-gpu ntasks-per-node open-mode output overcommit parsable quiet requeue signal time tres-per-task \
         use-min-nodes verbose wait",
    ),
    (CommandLineOnly, "autocomplete help usage version wrap"),
    (PassedOn, "account comment mail-type mail-user nice qos wckey"),
    (Counted, "cores-per-socket extra-node-info sockets-per-node threads-per-core"),
    (Skipped("the site that runs the job chooses the nodes"), "partition prefer"),
    (Skipped("the site that runs the job orders its own queue"), "priority"),
    (Skipped("the job gets all of its --time"), "time-min"),
    (Skipped("the job keeps all of its memory"), "mem-update"),
    (Skipped("the job shares its CPUs with no other"), "oversubscribe"),
    (Skipped("a job ends when one of its nodes fails"), "no-kill"),
    (Skipped("a job whose dependency can never be met is always cancelled"), "kill-on-invalid-dep"),
    (
        Skipped("the job gets the CPUs that it asks for, and each may be a hardware thread"),
        "hint ntasks-per-core",
    ),
    (
        Skipped("it changes only where tasks are placed or bound, and so only the job's speed"),
        "consolidate-segments contiguous distribution gpu-bind gres-flags mem-bind ntasks-per-socket segment spread-job \
         spread-segments switches tres-bind",
    ),
    (Skipped("the site that runs the job sets the speed of its hardware"), "cpu-freq gpu-freq power"),
    (
        Skipped("it changes only how Slurm starts and watches a job"),
        "acctg-freq delay-boot profile stepmgr wait-all-nodes",
    ),
    (Refused("the job might end after its deadline"), "deadline"),
    (
        Refused("it picks nodes of one cluster; --constraint picks them by attribute"),
        "batch exclude extra nodefile nodelist",
    ),
    (Refused("it picks a Slurm cluster; --at picks a site"), "cluster-constraint clusters"),
    (
        Refused("it names a reservation of Slurm's; `intertie reserve` makes one that works here"),
        "reservation",
    ),
    (Refused("it asks for something that only one cluster counts"), "licenses network resources resv-ports"),
    (Refused("a burst buffer belongs to one cluster"), "bb bbf"),
    (Refused("it picks nodes by the size of their disks; --disk books room for a job"), "tmp"),
    (Refused("the job would run outside its container"), "container container-id container-type"),
    (Refused("it changes how the job's nodes are set up"), "core-spec reboot thread-spec"),
    (Refused("it changes whose job this is, or what the job may access"), "context gid mcs-label uid"),
    (
        Refused("the job would get another environment; name its variables with --export"),
        "export-file get-user-env",
    ),
    (Refused("the job would get other resource limits; set them with `ulimit` in the script"), "propagate"),
    (Refused("it changes how Slurm runs the job's steps"), "external oom-kill-step"),
    (AlwaysRefused("use `intertie submit --parse-only`"), "test-only"),
];

/// The treatment of an option, by its usual long name.
pub(super) fn of(name: &str) -> Option<Treatment> {
    TREATMENTS
        .iter()
        .find(|(_, names)| names.split(' ').any(|known| known == name))
        .map(|(treatment, _)| *treatment)
}

/// Refuses something that only the home site's own Slurm can honour.
pub(super) fn refuse(place: Option<Place>, what: &str, why: &str, notes: &mut Notes) {
    let text = format!(
        "{what} cannot be honoured for a portable job: {why}. Remove it, or use --home if this site runs Slurm"
    );
    notes.refuse(place, &[Way::Portable], &text);
    notes.refuse(
        place,
        &[Way::HomeOther],
        &format!("{what} cannot be honoured without Slurm: {why}. Remove it"),
    );
}

/// A few values ask for nothing, or for more than their option otherwise does.
fn of_value(name: &str, value: &str, given: &ComponentOptions) -> Option<Treatment> {
    let (value, has_tasks) =
        (value.to_ascii_lowercase(), given.has("ntasks") || given.has("ntasks-per-node"));
    match (name, value.as_str()) {
        ("exclude" | "licenses" | "nodelist" | "reservation", "") => Some(Honoured),
        ("tmp", "0") | ("propagate", "none") => Some(Honoured),
        ("distribution", _) if value.starts_with("arbitrary") => {
            Some(Refused("it puts each task on a node of one cluster"))
        }
        ("ntasks-per-core" | "ntasks-per-socket", _) if value != "1" && !has_tasks => {
            Some(Refused("without --ntasks, the number of tasks would depend on the node"))
        }
        _ => of(name),
    }
}

pub(super) fn judge(given: &ComponentOptions, notes: &mut Notes) {
    let (unknown, known): (Vec<_>, Vec<_>) = given.all().partition(|(name, ..)| of(name).is_none());
    // Beside Slurm a plugin may define such an option, so the real sbatch judges it.
    for (name, _, place) in unknown.into_iter().take(MOST_NOTES) {
        let advice = match SBATCH.nearest(name) {
            Some(nearest) => format!("did you mean --{nearest}?"),
            None => "if a plugin of the home Slurm defines it, use --home".into(),
        };
        notes.refuse(Some(place), WITHOUT_SLURM, &format!("sbatch has no option {}; {advice}", quoted(name)));
    }
    for (name, value, place) in known {
        let (is_in_script, place) = (matches!(place, Place::Line(_)), Some(place));
        match of_value(name, value, given) {
            Some(CommandLineOnly) if is_in_script => {
                notes.warn(place, EVERY_WAY, &format!("--{name} is ignored in a script, as by sbatch"));
            }
            Some(PassedOn) => {
                let text =
                    format!("--{name} holds only if the job runs in the home Slurm; a partner skips it");
                notes.warn(place, &[Way::Portable], &text);
                notes.warn(
                    place,
                    &[Way::HomeOther],
                    &format!("--{name} is ignored: this site does not run Slurm"),
                );
            }
            Some(Counted) => {
                let text = format!(
                    "--{name} counts towards the job's size as in sbatch, but its nodes may be built otherwise"
                );
                notes.warn(place, WITHOUT_SLURM, &text);
            }
            Some(Skipped(why)) => notes.warn(place, WITHOUT_SLURM, &format!("--{name} is ignored: {why}")),
            Some(Refused(why)) => refuse(place, &format!("--{name}"), why, notes),
            Some(AlwaysRefused(advice)) => {
                notes.refuse(place, EVERY_WAY, &format!("--{name} cannot be honoured: {advice}"))
            }
            Some(Honoured | CommandLineOnly) | None => {}
        }
    }
}

pub(super) fn home_options(given: &ComponentOptions) -> Vec<String> {
    let passed = given.all().filter(|(name, ..)| of(name) == Some(PassedOn));
    let written = |(name, value, _)| match (name, value) {
        ("nice", "") => "--nice=100".into(),
        _ => format!("--{name}={}", text::readable(value)),
    };
    passed.map(written).collect()
}
