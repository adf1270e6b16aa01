//! The modules that a site shares, with the real Lmod.

use std::path::Path;

use crate::cluster::Cluster;
use crate::harness::{Site, until};

const LMOD: &str = "/usr/share/lmod/lmod/libexec/lmod";

/// Gives the site four modules. The software of `hidden/1` lies outside the folder that it shares.
fn install(site: &Site, selected: &str) -> Option<tempfile::TempDir> {
    if !Path::new(LMOD).exists() || !site.has_sandbox() {
        crate::skipped(format_args!("it needs Lmod and a sandbox"));
        return None;
    }
    let folder = tempfile::tempdir_in("/var/tmp").unwrap();
    let top = folder.path().display();
    site.shell(&format!(
        r#"cd {top}; chmod 755 .
        for one in soft/tool/1.0 soft/tool/2.0 soft/other/3 elsewhere/hidden/1; do
            module=${{one#*/}}; name=${{module%/*}}; mkdir -p $one/bin files/$name
            printf '#!/bin/sh\necho %s\n' $module > $one/bin/$name; chmod +x $one/bin/$name
            echo "prepend_path('PATH', '$PWD/$one/bin')" > files/$module.lua
        done"#
    ));
    site.edit_config("[[pool]]", &format!("[[pool]]\nmodules = [{selected}]"));
    site.append_config(&format!(
        "[modules]\ncommand = '{LMOD}'\npaths = ['{top}/files']\nfolders = ['{top}/soft']"
    ));
    site.say("policy reload").ok();
    Some(folder)
}

fn run(site: &Site, first: &str, body: &str, flags: &str) -> crate::harness::Said {
    site.in_project(&format!(
        "printf '%s\\n' '#!{first}' '#INTERTIE --portable' '{body}' > job.sh; intertie run {flags} job.sh"
    ))
}

#[test]
fn a_script_goes_to_the_pool_that_shares_its_modules() {
    let [north, south, east] = ["north --cpus 4", "south --cpus 2", "east --cpus 8"].map(Site::serving);
    [&south, &east].iter().for_each(|partner| partner.lend("unlimited", &north));
    let Some(folder) = install(&south, "'tool/1*', 'other', 'hidden'") else { return };
    until(|| north.say("modules").stdout.contains("tool/1.0"));
    assert_eq!(
        north.json("modules")["pools"][0]["names"],
        serde_json::json!(["other", "other/3", "tool/1.0"])
    );
    assert!(south.say("modules HID").ok().contains("elsewhere/hidden/1/bin"));

    let bash = |body: &str, flags: &str| run(&north, "/bin/bash -e", body, flags);
    let said = bash(
        "module purge; module load tool/1.0 > log.txt 2>&1; ml whatis other &> log; ml other || exit 1; tool; other; echo $INTERTIE_SITE",
        "",
    );
    assert_eq!((said.stdout.as_str(), said.stderr.as_str()), ("tool/1.0\nother/3\nsouth\n", ""));
    assert_eq!(
        run(&north, "/bin/sh", ". /etc/profile.d/modules.sh; module load other; other", "").ok(),
        "other/3\n"
    );
    assert_eq!(north.in_project("intertie run -- bash -c 'module load other; other'").ok(), "other/3\n");
    assert!(bash("module purge || exit 0", "").stderr.contains("not given the command"));
    run(&north, "/bin/sh", "module load other", "").refused(&["job.sh:3", "only in bash"]);
    // The name alone could stand for a version that is not shared.
    bash("module load tool", "").refused(&["job.sh:3", "needs the module tool,", "they share tool/1.0"]);
    bash("module load hidden/1", "").refused(&["needs the module hidden/1"]);
    bash("module load tool/$VERSION", "").refused(&["write the name out"]);
    bash("module use ~/own", "").refused(&["your own modules"]);
    bash("module load other", "--at east").refused(&["east", "the module other, which pool"]);
    // A job without modules sees none of their folders.
    assert_eq!(north.say(&format!("run --at south -- test -e {}", folder.path().display())).status, 1);

    south.edit_config("/soft']", "/nothing']");
    south.say("policy reload").refused(&["site.toml:", "No such file"]);
}

#[test]
fn a_slurm_partner_shares_its_modules() {
    let Some(cluster) = Cluster::slurm(2) else { return };
    let (north, south) = (Site::serving("north --cpus 1"), cluster.site("south", ""));
    south.lend("unlimited", &north);
    let Some(_folder) = install(&south, "'*'") else { return };
    until(|| north.say("modules").stdout.contains("tool/1.0"));
    assert_eq!(run(&north, "/usr/bin/env bash", "module load tool; srun tool", "").ok(), "tool/2.0\n");
}
