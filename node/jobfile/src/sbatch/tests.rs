use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use intertie_api_types::component::Component;
use intertie_slurm_syntax::options::{Given, SBATCH, usual_name};

use super::treatment::{self, Treatment};
use super::{begin, variables};
use crate::{Circumstances, Described, JobFile, Way, intertie_lines};

const WAYS: [Way; 3] = [Way::HomeSlurm, Way::HomeOther, Way::Portable];

fn given(options: &[(&str, &str)], variables: &[(&str, &[u8])]) -> Circumstances {
    Circumstances {
        folder: "/home/ada/project".into(),
        options: options
            .iter()
            .map(|(name, value)| Given { name: (*name).into(), value: (*value).into() })
            .collect(),
        variables: variables
            .iter()
            .map(|(name, value)| (name.into(), OsString::from_vec(value.to_vec())))
            .collect(),
        gpus: None,
        number: 70,
    }
}

fn parse(directives: &[u8], given: Circumstances) -> anyhow::Result<JobFile> {
    JobFile::parse(
        Path::new("job"),
        &[b"#!/bin/sh\n#SBATCH ", directives, b"\ntrue\n"].concat(),
        "ann".into(),
        given,
    )
}

fn file(directives: &str) -> JobFile {
    parse(directives.as_bytes(), given(&[], &[])).unwrap()
}

fn portable(file: &JobFile) -> Described {
    file.job(0, Way::Portable).unwrap()
}

#[test]
fn every_option_has_a_treatment_and_the_manual_gives_the_same() {
    let page = include_str!("../../../../docs/reference/sbatch-options.md");
    for entry in SBATCH.entries() {
        let word = match treatment::of(usual_name(entry.name)).expect(entry.name) {
            Treatment::Honoured => "Honoured",
            Treatment::CommandLineOnly => "Command line only",
            Treatment::PassedOn => "Passed on",
            Treatment::Counted => "Counted",
            Treatment::Skipped(_) => "Skipped",
            Treatment::Refused(_) | Treatment::AlwaysRefused(_) => "Refused",
        };
        let rows = page.lines().map(|line| line.split(" | ").collect::<Vec<_>>());
        let mut rows = rows.filter(|row| row.len() == 5 && row[0].contains(&format!("`--{}`", entry.name)));
        assert_eq!(rows.next().map(|row| row[3]), Some(word), "--{}", entry.name);
    }
    for (variable, option) in variables::all() {
        assert!(treatment::of(&option).is_some(), "{variable}");
    }
}

#[test]
fn warnings_and_refusals_depend_on_the_way() {
    let cases = [
        ("-p big", "-ww"),
        ("-A physics", "-ww"),
        ("--export=ALL", "--w"),
        ("--hint=nomultithread", "-ww"),
        ("-n 4 --ntasks-per-socket=2", "-ww"),
        ("--ntasks-per-socket=2", "-rr"),
        ("-d afterok:1", "---"),
        ("-L matlab", "-rr"),
        ("--gres=gpu:1,scratch:10G", "-rr"),
        ("--tres-per-task=license/x=1", "-rr"),
        ("--exclusive=user", "-rr"),
        ("--get-user-env", "-rr"),
        ("--plugin-option 4", "-rr"),
        ("-t 0", "-rr"),
        ("-D ../up", "--r"),
        ("-D /scratch", "--r"),
        ("-Q\n#PBS -l nodes=2", "wrr"),
        ("--ignore-pbs\n#PBS -l nodes=2", "---"),
        ("-C a&(b", "-ee"),
        ("-a 1-9%2", "---"),
        ("--test-only", "rrr"),
        ("-H -W -b noon --signal=USR1 --requeue -D sub", "---"),
    ];
    for (directives, expected) in cases {
        let verdict = |way| match file(directives).job(0, way) {
            Err(_) => 'e',
            Ok(job) if !job.refusals.is_empty() => 'r',
            Ok(job) if !job.warnings.is_empty() => 'w',
            Ok(_) => '-',
        };
        assert_eq!(String::from_iter(WAYS.map(verdict)), expected, "{directives}");
    }
}

#[test]
fn the_command_line_overrides_variables_and_they_override_the_script() {
    let variables: [(_, &[u8]); 3] =
        [("SBATCH_TIMELIMIT", b"7"), ("SBATCH_JOB_NAME", b"b"), ("SBATCH_WAIT", b"no")];
    let options = [("job-name", "c"), ("mem-per-cpu", "2")];
    let file = parse(b"-t 5 -J a -W --mem=1G -n 2", given(&options, &variables)).unwrap();
    let job = portable(&file);
    assert_eq!((job.time.unwrap().0, job.name.unwrap()), (420_000, "c".into()));
    assert_eq!((job.parts[0].total_memory(), file.script().unwrap().wait), (Some(4 << 20), false));
    let told = |given| parse(b"", given).err().unwrap().to_string();
    assert!(told(given(&[("ntasks", "x")], &[])).starts_with("the command line: --ntasks: "));
    assert!(told(given(&[], &[("SBATCH_GPUS", b"a:b")])).starts_with("the variable SBATCH_GPUS: --gpus: "));
}

#[test]
fn exported_values_keep_their_bytes() {
    let file =
        parse(b"--export=WHO,UNSET,CITY=K\xf6ln,\"'L=a,b'\"\r", given(&[], &[("WHO", b"Jos\xe9")])).unwrap();
    let export = &file.script().unwrap().export;
    let named: Vec<_> = export.named.iter().map(|(name, value)| [&name[..], value].join(&b'=')).collect();
    assert_eq!(named, [&b"CITY=K\xf6ln"[..], b"L=a,b", b"WHO=Jos\xe9"]);
    assert!(export.is_explicit && !export.all);
}

#[test]
fn a_job_never_gets_a_count_of_nodes_that_its_list_excludes() {
    for (directives, expected) in [
        ("-N 1,2,4", (1, 1, false)),
        ("-N 1,2,4 -n 16", (1, 4, true)),
        ("-N 1,2,4 -n 12", (1, 2, false)),
        ("-N 1-15:4 -n 6 --ntasks-per-node=2", (5, 5, false)),
        ("-N 2-4 -n 7", (2, 4, false)),
        ("-w n[1-2],m7", (3, 3, false)),
    ] {
        let part = &portable(&file(directives)).parts[0];
        assert_eq!((part.least_nodes(), part.most_nodes.unwrap(), part.even), expected, "{directives}");
    }
    assert!(parse(b"-N 2,8 -n 3 --ntasks-per-node=1", given(&[], &[])).is_err());
}

#[test]
fn resources_for_each_task_count_towards_the_size() {
    for list in ["cpu=3,gres/gpu=2", "gres/gpu:a100=2,cpu=3", "cpu:3,gres:gpu:2"] {
        let part = &portable(&file(&format!("-n 2 --tres-per-task={list}"))).parts[0];
        assert_eq!((part.all_cpus(), part.total_gpus()), (6, Some(4)), "{list}");
    }
}

#[test]
fn a_script_gives_what_it_says_beyond_its_size() {
    let file =
        file("-a 3,5 -A x --mail-type=begin --mail-type=end --nice --signal=B:USR1@90 -e %x.%b -d afterok:1");
    let script = file.script().unwrap();
    assert_eq!(script.home_options, ["--account=x", "--mail-type=begin,end", "--nice=100"]);
    assert_eq!(
        script.streams.named(&script.series, 1),
        [None, Some("slurm-70_5.out".into()), Some("job.5".into())]
    );
    let signal = script.signal.unwrap();
    assert_eq!(
        (i32::from(signal.number), signal.before.0, signal.is_for_shell),
        (libc::SIGUSR1, 90_000, true)
    );
    assert_eq!(
        (script.dependency.as_deref(), script.has("nice"), script.hold),
        (Some("afterok:1"), true, false)
    );
    let home = file.job(0, Way::HomeOther).unwrap();
    assert!(home.command.is_empty() && home.inputs.is_empty() && home.deliveries.is_empty());
}

#[test]
fn a_portable_script_runs_in_its_chdir_with_its_input_and_arguments() {
    use std::os::unix::fs::PermissionsExt;
    let (job, top) = (portable(&file("-D '-a b' -i in")), tempfile::tempdir().unwrap());
    assert_eq!(job.deliveries[0].to, "-a b/slurm-70.out");
    let script = top.path().join(".intertie-script");
    std::fs::create_dir(top.path().join("-a b")).unwrap();
    std::fs::write(top.path().join(".intertie-input"), "fed").unwrap();
    std::fs::write(&script, "#!/bin/sh\necho \"${PWD##*/}\" \"$@\" $(cat)").unwrap();
    std::fs::set_permissions(script, std::fs::Permissions::from_mode(0o755)).unwrap();
    let mut command = std::process::Command::new(&job.command[0]);
    let said = command.args(&job.command[1..]).arg("first").current_dir(&top).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&said.stdout), "-a b first fed\n");
}

#[test]
fn a_plain_command_is_changed_only_by_the_options_that_it_has() {
    let command = |options| portable(&JobFile::of_command("user".into(), given(options, &[])).unwrap());
    let bare = command(&[]);
    assert_eq!((bare.parts, bare.has_tasks, bare.name), (vec![Component::default()], false, None));
    assert!(
        bare.command.is_empty()
            && bare.env.is_empty()
            && bare.inputs.is_empty()
            && bare.deliveries.is_empty()
    );
    let sized = command(&[("cpus-per-task", "4"), ("ntasks", "2")]);
    assert_eq!((sized.parts[0].all_cpus(), sized.has_tasks), (8, true));
}

#[test]
fn intertie_lines_are_found_and_a_misplaced_one_is_an_error() {
    let script = b"#!/bin/sh\r\n# caf\xe9\r\n#INTERTIE --input 'a b' # why\r\n##INTERTIE --home\r\n#Intertie is used\r\n\
                   #INTERTIE_DIR=x\r\ncat <<END\r\n#!/bin/sh\r\n#INTERTIE --home\r\nEND\r\n";
    assert_eq!(intertie_lines(script).unwrap(), [(3, vec!["--input".to_owned(), "a b".into()])]);
    for (lines, cause) in [
        ("\n#intertie --home", "in capitals"),
        ("\n #INTERTIE --home", "start of the line"),
        ("true\n#INTERTIE --home", "after the first command"),
    ] {
        let told = intertie_lines(format!("#!/bin/sh\n{lines}\n").as_bytes()).unwrap_err().to_string();
        assert!(told.starts_with("line 3: ") && told.contains(cause), "{told}");
    }
}

#[test]
fn a_begin_is_the_next_such_time_in_the_local_zone() {
    let zone = jiff::tz::TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
    let now = "2027-03-27T11:00Z".parse::<jiff::Timestamp>().unwrap().to_zoned(zone);
    for (text, utc) in [
        ("4pm", "2027-03-27T15:00"),
        ("noon", "2027-03-28T10:00"),
        ("tomorrow 9 am", "2027-03-28T07:00"),
        ("now + 2 hours", "2027-03-27T13:00"),
        ("01/02", "2028-01-01T23:00"),
    ] {
        assert_eq!(begin::read(text, &now).unwrap().to_string(), format!("{utc}:00Z"), "{text}");
    }
}
