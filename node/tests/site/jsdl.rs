//! JSDL documents.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Site, text};

const ECHO: &str = "<Application><POSIXApplication><Executable>echo</Executable><Argument>a-N</Argument><Argument>b</Argument></POSIXApplication></Application>";

/// The description is on line 2.
fn write(site: &Site, description: &str, after: &str) {
    let head = "<JobDefinition xmlns='http://schemas.ggf.org/jsdl/2005/11/jsdl' xmlns:it='urn:intertie:jsdl:1' xmlns:v='urn:vendor'>";
    fs::write(
        site.home().join("job"),
        format!("{head}\n<JobDescription>{description}</JobDescription>{after}</JobDefinition>"),
    )
    .unwrap();
}

/// `Name=4`, `Name>4` (at least), `Name<4` (at most) and `Name=2..4`; `(` and `)` enclose a clause.
fn resources(site: &Site, short: &str) -> Value {
    let element = |word: &str| {
        let Some(at) = word.find(['=', '>', '<']) else {
            return word.replace('(', "<Resources>").replace(')', "</Resources>");
        };
        let part = |part: &str| match (&part[..1], part[1..].split_once("..")) {
            (_, Some((low, high))) => format!(
                "<Range><LowerBound>{low}</LowerBound><UpperBound exclusiveBound='true'>{high}</UpperBound></Range>"
            ),
            (sign, None) => format!(
                "<{0}>{1}</{0}>",
                ["Exact", "LowerBoundedRange", "UpperBoundedRange"]["=><".find(sign).unwrap()],
                &part[1..]
            ),
        };
        format!("<{0}>{1}</{0}>", &word[..at], word[at..].split(',').map(part).collect::<String>())
    };
    write(
        site,
        &format!("{ECHO}<Resources>{}</Resources>", short.split(' ').map(element).collect::<String>()),
        "",
    );
    site.list("submit --parse-only job")[0].clone()
}

#[test]
fn every_public_document_is_read_or_refused_by_name() {
    let Some(data) = crate::public_data("jsdl") else { return };
    let mut site = Site::serving("north --cpus 8");
    site.reconfigure("# nodes = 1", "nodes = 8");
    site.say("drain").ok();
    for path in fs::read_dir(&data).unwrap().map(|file| file.unwrap().path()).filter(|path| path.is_file()) {
        let jobs = site.list(&format!("submit --parse-only {}", path.display()));
        if jobs[0]["refused"] == true {
            site.say(&format!("submit {}", path.display())).refused(&["cannot be honoured", ".jsdl:"]);
        } else if jobs.len() < 1000 {
            fs::write(site.home().join("stdin"), "").unwrap();
            site.submit(&path.display().to_string());
        } else {
            assert_eq!(
                (jobs.len(), &jobs[99_999]["name"], &jobs[41]["command"]),
                (100_000, &json!("ls-100000"), &json!(["/bin/ls", "42"]))
            );
        }
    }
    for (name, cause) in [
        ("genesis2-ls-malformed", "the XML is broken"),
        ("gridsam-invalid", "has no <JobDescription>"),
        ("unicore-stagein_problem", "\"wrongscheme\""),
    ] {
        site.say(&format!("submit {}/invalid/{name}.jsdl", data.display()))
            .refused(&[&format!("{name}.jsdl:"), cause]);
    }
}

#[test]
fn all_ranges_of_all_clauses_hold_together() {
    let site = Site::new("north");
    let cases = [
        (
            "TotalCPUCount=4.0 IndividualPhysicalMemory>1e9 IndividualCPUTime<60",
            json!([4, null, 1_000_000_000, 60]),
        ),
        ("TotalCPUCount=720 ( TotalResourceCount=1 IndividualCPUCount=8 ) ( )", json!([720, 2, null, null])),
        ("IndividualPhysicalMemory=1..4000001 IndividualCPUTime>1", json!([null, null, 4_000_000, 3600])),
        ("IndividualCPUCount=4 TotalCPUCount>10", json!([12, 3, null, null])),
        ("IndividualCPUCount=3,=8 TotalCPUCount=16,=18 TotalCPUTime=160", json!([16, 2, null, 10])),
        ("TotalResourceCount=2..3 TotalCPUCount=3..9 TotalPhysicalMemory=8", json!([4, 2, 8, null])),
        ("IndividualPhysicalMemory=4 TotalPhysicalMemory>9", json!([null, 3, 12, null])),
        (
            "TotalCPUCount=20 TotalPhysicalMemory=100 ( IndividualCPUCount=8 TotalResourceCount=1 ) ( IndividualCPUCount=4 )",
            json!([20, 4, 100, null]),
        ),
        (
            "IndividualCPUCount=2 TotalResourceCount=5 ( ( ) ( TotalResourceCount=2 ) ) ( TotalCPUCount=2 )",
            json!([10, 5, null, null]),
        ),
    ];
    for (short, size) in cases {
        let job = resources(&site, short);
        assert_eq!(
            (json!(["cpus", "nodes", "memory_bytes", "time_s"].map(|key| &job[key])), &job["refused"]),
            (size, &json!(false)),
            "{short}: {job}"
        );
    }
    let noted = [
        ("TotalCPUCount>4,<8", false, "matches every number"),
        ("v:Queue=1", false, "another vendor's"),
        (
            "IndividualCPUCount=4 TotalCPUCount=10",
            true,
            "IndividualCPUCount, TotalCPUCount cannot be honoured",
        ),
        ("TotalCPUCount<3 ( TotalCPUCount=2 ) ( TotalCPUCount=2 )", true, "with the clauses beneath"),
        ("v:TotalCPUCount=8", true, "a namespace that is not JSDL's"),
        ("TotalDiskSpace>1e9", true, "TotalDiskSpace cannot be honoured"),
        ("TotalCpuCount=2", true, "has no element \"TotalCpuCount\""),
    ];
    for (short, refused, words) in noted {
        let job = resources(&site, short);
        assert!(job["refused"] == refused && text(&job["warnings"][0]).contains(words), "{short}: {job}");
    }
}

#[test]
fn assignments_advance_together_nesting_multiplies_and_siblings_add() {
    let site = Site::new("north");
    let assign = |path, values| {
        format!("<Assignment><DocumentNode><Match>{path}</Match></DocumentNode>{values}</Assignment>")
    };
    let (first, second) = ("substring(//p:Argument[1], 3, 1)", "/*/*/*/*/p:Argument[last()]");
    let words = "<Values><Value>x</Value><Value>y</Value></Values>";
    let outer =
        assign(first, "<LoopInteger start='9' end='5' step='-2'><Exception>7</Exception></LoopInteger>")
            + &assign("//Executable", words);
    let inner = assign(second, "<LoopDouble start='0.1' end='0.3' step='0.1'/>");
    write(
        &site,
        ECHO,
        &format!("<Sweep>{outer}<Sweep>{inner}</Sweep></Sweep><Sweep>{}</Sweep>", assign(second, words)),
    );
    let command =
        |job: &Value| job["command"].as_array().unwrap().iter().map(text).collect::<Vec<_>>().join(" ");
    let commands: Vec<_> = site.list("submit --parse-only job").iter().map(command).collect();
    assert_eq!(
        commands,
        [
            "x a-9 0.1",
            "x a-9 0.2",
            "x a-9 0.3",
            "y a-5 0.1",
            "y a-5 0.2",
            "y a-5 0.3",
            "echo a-N x",
            "echo a-N y"
        ]
    );

    let wide = assign(second, "<LoopInteger start='1' end='1e15'/>");
    let faults = [
        (format!("<Sweep>{wide}<Sweep>{wide}</Sweep></Sweep>"), "and the most is 250000"),
        (format!("<Sweep>{}</Sweep>", assign("//Argument", words)), "matches 2 elements"),
        (format!("<Sweep>{inner}{}</Sweep>", assign(first, words)), "has 2 values"),
        ("<a>".repeat(1_000_000), "nested more than 64 deep"),
        ("&lol;".into(), "the XML is broken"),
        ("<!DOCTYPE a [<!ENTITY a 'aaaa'><!ENTITY b '&a;&a;&a;'>]>".into(), "DOCTYPE"),
    ];
    for (after, cause) in faults {
        write(&site, ECHO, &after);
        site.say("submit --parse-only job").refused(&["job:2: ", cause]);
    }
}

#[test]
fn a_document_runs_at_a_partner_with_its_files_processes_and_model() {
    let (north, _south) = Site::pair("cpus=8");
    let home = north.home().display();
    fs::write(north.home().join("my program"), "#!/bin/sh\n[ $SLURM_PROCID = 1 ] || { cat; echo \"$1 $WHO $(ulimit -n) ${PWD##*/}\"; echo made >made; }").unwrap();
    fs::write(north.home().join("in"), "read ").unwrap();
    let stage = |name, end, uri: &str, flag| {
        format!(
            "<DataStaging><{end}><URI>{uri}</URI></{end}><FileName>{name}</FileName><CreationFlag>{flag}</CreationFlag></DataStaging>"
        )
    };
    let application = "<Application><SPMDApplication><Executable>run.sh</Executable><Argument>$(a) &lt;b&gt;</Argument><Input>stdin</Input>\
        <Output>stdout</Output><WorkingDirectory>sub</WorkingDirectory><Environment name='WHO'>me</Environment>\
        <OpenDescriptorsLimit>99</OpenDescriptorsLimit><NumberOfProcesses>2</NumberOfProcesses></SPMDApplication></Application>";
    let files = [
        stage("run.sh", "Source", &format!("file://{home}/my%20program"), "overwrite"),
        stage("stdin", "Source", "in", "overwrite"),
        stage("stdout", "Target", "all", "append"),
        stage("made", "Target", &format!("file://{home}/results/one"), "overwrite"),
        stage("made", "Target", "in", "dontOverwrite"),
    ];
    fs::write(north.home().join("all"), "earlier\n").unwrap();
    write(&north, &(files.concat() + application), "");
    north.say("run job").ok();
    let read = |name| fs::read_to_string(north.home().join(name)).unwrap();
    assert_eq!(
        ["all", "results/one", "in"].map(read),
        ["earlier\nread $(a) <b> me 99 sub\n", "made\n", "read "]
    );
    let nproc = "<Application><HPCProfileApplication><Executable>nproc</Executable></HPCProfileApplication></Application>";
    write(&north, &format!("{nproc}<Resources><it:Model>virtual</it:Model></Resources>"), "");
    assert_eq!(north.say("run job").ok(), "1\n");
    let conditions = [
        ("<it:Model>quantum</it:Model>", "Model cannot be honoured"),
        (
            "<IndividualCPUSpeed><LowerBoundedRange>9e10</LowerBoundedRange></IndividualCPUSpeed>",
            "pool.speed",
        ),
        (
            "<CPUArchitecture><CPUArchitectureName>sparc</CPUArchitectureName></CPUArchitecture>",
            "attribute sparc",
        ),
    ];
    for (condition, cause) in conditions {
        write(&north, &format!("{nproc}<Resources>{condition}</Resources>"), "");
        north.say("submit job").refused(&[cause]);
    }
}
