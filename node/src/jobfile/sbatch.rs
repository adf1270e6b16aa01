//! An sbatch script: what its directives say of the whole job, and the jobs of its array.

mod directives;
mod size;

use std::path::Path;

use intertie_protocol::Span;

use self::directives::Component;
use super::pattern::expand;
use super::{Circumstances, Described, Fault, Input, after, fault, indices};
use crate::site::{Delivery, Origin};

const SCRIPT: &str = ".intertie-script";
/// These are read, or change nothing about a job.
const HONOURED: &str = "array constraint cpus-per-gpu cpus-per-task error exclusive export gpus gpus-per-node gpus-per-socket \
    gpus-per-task gres input job-name mem mem-per-cpu mem-per-gpu mincpus no-requeue nodes ntasks ntasks-per-gpu ntasks-per-node \
    open-mode output overcommit requeue time ignore-pbs parsable quiet verbose use-min-nodes comment \
    sockets-per-node test-only";

pub(super) struct Script {
    template: Described,
    number: u32,
    array: Option<Vec<u32>>,
    /// The patterns of standard input, output and error.
    streams: [Option<String>; 3],
    append: bool,
}

impl Script {
    pub(super) fn read(
        path: &Path,
        text: &str,
        runnable: &[u8],
        user: String,
        given: Circumstances,
    ) -> Result<Self, Fault> {
        if !text.trim_start().starts_with("#!") {
            return fault(
                1,
                "this is neither a script, whose first line is like #!/bin/bash, nor JSDL; a command goes after `--`",
            );
        }
        let (mut components, mut warnings) = directives::read(text)?;
        if let (Some(nodes), [only]) = (given.nodes, &mut components[..]) {
            only.set("nodes", nodes.to_string());
        }
        let mut job = Described {
            has_tasks: true,
            is_script: true,
            command: vec![format!("./{SCRIPT}")],
            ..Described::default()
        };
        for component in &components {
            size::read(component, given.gpus, &mut job, &mut warnings)?;
            let unheeded =
                component.all().filter(|(name, _)| !HONOURED.split(' ').any(|known| known == *name));
            warnings.extend(unheeded.map(|(name, line)| (line, why_ignored(name))));
            job.time = job.time.max(time(component, &mut warnings)?);
        }
        let first = &components[0];
        let file_name = path.file_name().map(|name| name.to_string_lossy().into());
        job.name = given.name.or(first.text("job-name")).or(file_name);
        job.rerun = first.line("requeue") > first.line("no-requeue");
        export(first, &mut job, &mut warnings);
        job.env.extend([
            ("SLURM_JOB_NAME".into(), job.name.clone().unwrap_or_default()),
            ("SLURM_JOB_USER".into(), user),
        ]);
        let (list, line) = (given.array.or(first.text("array")), first.line("array").unwrap_or(1));
        let (list, most_at_once) =
            list.as_deref().map(|list| list.split_once('%').unwrap_or((list, ""))).unzip();
        let array = list.map(indices::read).transpose().or_else(|cause| fault(line, cause))?;
        if most_at_once.is_some_and(|most| !most.is_empty()) {
            warnings.push((
                line,
                "the array's limit on jobs at once is ignored; a VO's quota of `jobs` sets one".into(),
            ));
        }
        warnings.sort();
        job.warnings = warnings
            .iter()
            .take(100)
            .map(|(line, text)| format!("{}:{line}: {text}", path.display()).into())
            .collect();
        job.inputs.push(Input::Script { name: SCRIPT.into(), text: runnable.into() });
        let only_tests = |line| {
            format!(
                "{}:{line}: --test-only cannot be honoured: use `intertie submit --parse-only`",
                path.display()
            )
        };
        job.refusals.extend(first.line("test-only").map(|line| only_tests(line).into()));
        let append = first.text("open-mode").is_some_and(|mode| mode.eq_ignore_ascii_case("append"));
        Ok(Self {
            template: job,
            number: given.number,
            array,
            streams: ["input", "output", "error"].map(|name| first.text(name)),
            append,
        })
    }

    pub(super) fn count(&self) -> usize {
        self.array.as_ref().map_or(1, Vec::len)
    }

    pub(super) fn job(&self, index: usize) -> Described {
        let (mut job, number) = (self.template.clone(), self.number + index as u32);
        let mut facts = vec![("JOB_ID", number), ("JOBID", number)];
        if let Some(all @ [first, ..]) = self.array.as_deref() {
            let step = all.get(1).map_or(1, |second| second - first);
            facts.extend([
                ("ARRAY_JOB_ID", self.number),
                ("ARRAY_TASK_ID", all[index]),
                ("ARRAY_TASK_COUNT", all.len() as u32),
            ]);
            facts.extend([
                ("ARRAY_TASK_MIN", *first),
                ("ARRAY_TASK_MAX", all[all.len() - 1]),
                ("ARRAY_TASK_STEP", step),
            ]);
        }
        job.env.extend(facts.into_iter().map(|(name, value)| (format!("SLURM_{name}"), value.to_string())));
        let named = |pattern: &String| expand(pattern, 0, &|name| job.env.get(name).cloned());
        let [input, output, error] = self.streams.each_ref().map(|pattern| pattern.as_ref().map(named));
        if let Some(source) = input.filter(|path| path != "/dev/null") {
            let name = ".intertie-input".to_owned();
            job.command = after("exec <\"$1\"; ", vec![name.clone()], job.command);
            job.inputs.push(Input::File { name, source: source.into(), is_program: false });
        }
        let error = error.or(output.clone());
        let place = |name: &Option<String>| name.as_ref().map(|name| Path::new(".").join(name));
        let appends = [self.append, self.append || place(&error) == place(&output)];
        for ((from, to), append) in
            [(Origin::Stdout, output), (Origin::Stderr, error)].into_iter().zip(appends)
        {
            job.deliveries.extend(to.filter(|to| to != "/dev/null").map(|to| Delivery {
                from,
                to,
                append,
                overwrite: true,
            }));
        }
        job
    }
}

fn why_ignored(name: &str) -> String {
    match name {
        "dependency" | "begin" | "hold" | "deadline" => {
            format!("--{name} is ignored: the job starts as soon as there is room")
        }
        "chdir" => "--chdir is ignored: the job runs in a folder of its own, which --input fills".into(),
        "wait" => "--wait is ignored: `intertie run` waits".into(),
        "wrap" => "--wrap is ignored: the script itself runs".into(),
        "signal" => {
            "--signal is ignored: the job gets SIGTERM at its time limit, and SIGKILL 5 s later".into()
        }
        "account" => "--account is ignored: --vo says whose job it is".into(),
        "mail-type" | "mail-user" => format!("--{name} is ignored: Intertie sends no mail"),
        _ if name.starts_with('-') => {
            format!("{} is ignored: sbatch has no such option without a plugin", super::quoted(name))
        }
        _ => format!("--{name} is ignored: it means something at one site only"),
    }
}

fn time(component: &Component, warnings: &mut Vec<(usize, String)>) -> Result<Option<Span>, Fault> {
    let is_endless =
        |text: &str| ["infinite", "unlimited", "-1"].iter().any(|word| text.eq_ignore_ascii_case(word));
    let time = component
        .value("time", |text| if is_endless(text) { Ok(Span::ZERO) } else { text.parse::<Span>() })?;
    if let Some(line) = component.line("time").filter(|_| time == Some(Span::ZERO)) {
        warnings
            .push((line, "every job needs a time limit, so this one gets the site's `default_time`".into()));
    }
    Ok(time.filter(|time| *time > Span::ZERO))
}

/// The submitter's variables may be secrets, so only those that are named go along.
fn export(component: &Component, job: &mut Described, warnings: &mut Vec<(usize, String)>) {
    for item in
        component.text("export").iter().flat_map(|list| list.split(',')).filter(|item| !item.is_empty())
    {
        match (item.split_once('='), item.to_ascii_uppercase().as_str()) {
            (Some((name, value)), _) => drop(job.env.insert(name.into(), value.into())),
            (_, "NONE" | "NIL") => {}
            (_, "ALL") => warnings.extend(
                component
                    .line("export")
                    .map(|line| (line, "--export=ALL sends nothing; name each variable".into())),
            ),
            _ => job.env.extend(std::env::var(item).map(|value| (item.into(), value))),
        }
    }
}
