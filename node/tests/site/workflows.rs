//! The Snakemake plugin and the Python client, as they are installed from `node/clients`.

use std::path::PathBuf;

use crate::cluster::Cluster;
use crate::harness::{Said, Site, text};
use crate::manual::examples;
use crate::remote::{Remote, token};

/// The folder of the tests' own files.
pub(crate) const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/site");

pub(crate) fn environment() -> Option<PathBuf> {
    let folder = std::env::var_os("INTERTIE_TEST_WORKFLOWS").map(PathBuf::from);
    folder.or_else(|| (crate::skipped(format_args!("INTERTIE_TEST_WORKFLOWS names no environment")), None).1)
}

/// Runs a script in the site's project, with that environment active.
pub(crate) fn activated(site: &Site, script: &str) -> Said {
    let programs = environment().unwrap().join("bin");
    site.in_project(&format!("export PATH={}:$PATH PYTHONDONTWRITEBYTECODE=1\n{script}", programs.display()))
}

fn pair() -> Option<(Site, Site)> {
    environment()?;
    Some(Site::pair("unlimited")).filter(|(_, south)| south.has_sandbox())
}

/// Whether the site has each folder of the environment once, and no other tree.
fn has_one_environment(site: &Site, job: &serde_json::Value) -> bool {
    site.json("cache")["trees"].as_array().unwrap().len() == job["with"].as_array().unwrap().len()
}

#[test]
fn snakemake_makes_the_same_files_over_a_plain_and_a_slurm_partner_as_here() {
    let Some(((north, south), cluster)) = pair().zip(Cluster::slurm(2)) else { return };
    let east = cluster.site("east", "");
    east.lend("unlimited", &north);
    let flags = "--jobs 50 --retries 1 --config word=ripe";
    let prepare = format!(
        "for name in near far; do cp -r {HERE}/clients/workflow $name; done; echo outside > shared.txt"
    );
    activated(&north, &format!("{prepare}; cd near; snakemake --cores 2 {flags}")).ok();
    let run = || activated(&north, &format!("cd far; snakemake --executor intertie {flags}"));
    let first = run();
    assert!(first.stderr.contains("is failed") && first.stderr.contains("Trying to restart"), "{first:?}");
    first.ok();
    north
        .in_project("diff -r -x .snakemake -x __pycache__ near far; grep -q 'attempt 2' far/logs/flaky.log")
        .ok();
    let jobs = north.list("jobs");
    let named = |name: &str| jobs.iter().find(|job| job["name"] == name).unwrap();
    assert_eq!([&named("count")["site"], &named("summary")["site"]], ["south", "east"]);
    let summary = named("summary");
    assert_eq!([&summary["cpus"], &summary["memory_bytes"], &summary["time_s"]], [2, 600 << 20, 420]);
    let second = run();
    assert!(second.stderr.contains("Nothing to be done"), "{second:?}");
    assert_eq!(north.list("jobs").len(), jobs.len());
    assert!([&south, &east].iter().all(|site| has_one_environment(site, summary)));
}

#[test]
fn snakemake_follows_its_page_runs_a_container_and_cancels_on_ctrl_c() {
    let Some((north, _south)) = pair().filter(|_| crate::has("umoci")) else { return };
    assert_eq!(activated(&north, &examples("guides/snakemake.md", "sh").concat()).ok(), "4\n9\n");
    let rules = r#"rule inside:
    output: "inside"
    container: "oci:image:one"
    shell: "(cat /app/note; python) > {output}"
rule greedy:
    output: "greedy"
    resources: gpu="3"
    shell: "true"
rule slow:
    output: "slow"
    shell: "sleep 600"
rule folder:
    output: directory("folder")
    shell: "mkdir {output}; cp {workflow.basedir}/config/word {output}"
rule far:
    input: "/etc/passwd"
    output: "far"
    shell: "true""#;
    std::fs::write(north.home().join("project/Snakefile"), rules).unwrap();
    let run = |words: &str| activated(&north, &format!("snakemake --executor intertie --jobs 5 {words}"));
    let libraries = "$(python -c 'import sysconfig; print(sysconfig.get_config_var(\"DESTSHARED\"))')";
    let python = "$(realpath $(type -P python)) $(dirname $(type -P python))/../lib";
    activated(&north, &format!("bash {HERE}/system-image.sh {libraries} {python}")).ok();
    run("inside --sdm apptainer").ok();
    assert_eq!(north.shell("cat project/inside"), "from the image\npython of the image\n");
    for (words, cause) in
        [("greedy", "3 GPUs"), ("far", "--intertie-bring /etc"), ("slow --sdm conda", "cannot build conda")]
    {
        let said = run(words);
        assert!(said.status == 1 && said.stderr.contains(cause), "{said:?}");
    }
    north.in_project("mkdir -p config run/folder; touch config/word run/folder/stale").ok();
    run("--directory run --force folder").ok();
    assert_eq!(north.shell("ls project/run/folder"), "word\n");
    north
        .in_project(
            r#"echo old > kept; printf 'rule a:\n  output: update("kept")\n  shell: "false"' > updating"#,
        )
        .ok();
    assert!(
        run("-F --snakefile updating").stderr.contains("localrule: True")
            && north.shell("cat project/kept") == "old\n"
    );
    north
        .in_project(
            r#"touch a.py; printf 'rule a:\n  container: "oci:image:one"\n  script: "a.py"' > scripted"#,
        )
        .ok();
    assert!(run("--snakefile scripted").stderr.contains("not its container's"));
    // Whoever runs the tests in the background has SIGINT ignored, and that is inherited.
    let interrupt = "set -m; env --default-signal=INT snakemake --executor intertie --jobs 5 slow & \
        for _ in $(seq 600); do intertie jobs --state running | grep -q slow && break; sleep 0.2; done; kill -INT %1; wait $! || true";
    activated(&north, interrupt).ok();
    let slow = north.list("jobs --name slow").pop().unwrap();
    assert_eq!(north.json(&format!("job wait {}", text(&slow["id"])))["state"], "cancelled");
}

#[test]
#[ignore = "it takes several minutes"]
fn a_snakemake_workflow_of_two_hundred_jobs_sends_its_environment_to_each_site_once() {
    let Some((north, south)) = pair() else { return };
    let east = Site::serving("east --cpus 8");
    east.lend("unlimited", &north);
    let rules = "rule all:\n    input: expand('out/{n}', n=range(200))\nrule one:\n    output: 'out/{n}'\n    threads: 2\n    \
        resources: intertie_flags=lambda wildcards: '--at ' + ['south', 'east'][int(wildcards.n) % 2]\n    shell: 'echo $INTERTIE_SITE > {output}'";
    north.in_project("true").ok();
    std::fs::write(north.home().join("project/Snakefile"), rules).unwrap();
    activated(&north, "snakemake --executor intertie --jobs 50").ok();
    assert_eq!(north.shell("sort project/out/* | uniq -c | tr -s ' '"), " 100 east\n 100 south\n");
    assert!([&north, &south, &east].iter().all(|site| has_one_environment(site, &north.list("jobs")[0])));
}

#[test]
fn the_python_client_follows_its_page_and_works_over_the_socket_and_over_tcp() {
    let Some((mut north, _south)) = pair() else { return };
    let (remote, token) = (Remote::open(&mut north, ""), token(&north, ""));
    north.in_project("true").ok();
    std::fs::write(north.home().join("project/page.py"), examples("guides/python.md", "python").concat())
        .unwrap();
    let said = activated(&north, "python page.py").ok();
    assert!(
        ["done at", "apple\npear", "'task 3\\n']", "north never", "the sum is 36"]
            .iter()
            .all(|words| said.contains(words)),
        "{said}"
    );
    assert_eq!(
        activated(&north, &format!("python {HERE}/clients/use_client.py {} {token}", remote.url)).ok(),
        "passed\n"
    );
}
