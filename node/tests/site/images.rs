//! Jobs in container images, which real tools have built and a real registry serves.

use std::process::{Child, Command, Stdio};

use crate::cluster::{Cluster, ports};
use crate::harness::{Site, text, until};
use crate::people::{Daemon, People};

/// Builds `oci:layout:one` in three layers. The later ones remove a file, empty a folder and add a hard link.
const BUILD: &str = r##"umoci init --layout layout; umoci new --image layout:one
layer() { umoci unpack --rootless --image layout:one bundle; (cd bundle/rootfs; eval "$1"); umoci repack --image layout:one bundle; rm -rf bundle; }
layer 'mkdir -p usr/bin app/old home tmp; ln -s usr/bin bin; cp /bin/busybox bin; for name in sh ls cat id pwd touch; do ln -s busybox bin/$name; done
       echo first > app/gone; echo first > app/kept; touch app/old/file'
layer 'rm app/gone; echo second > app/kept; ln app/kept app/twin; printf "#!/bin/sh\necho entered; exec \"\$@\"" > app/enter; chmod 700 app/enter'
mkdir fresh; echo new > fresh/new; umoci insert --rootless --opaque --image layout:one fresh /app/old
umoci config --image layout:one --config.env COLOUR=green --config.env PATH=/app:/bin --config.workingdir /app \
    --config.entrypoint enter --config.cmd ls --config.cmd . --config.cmd old"##;
/// What that image prints by itself.
const LISTED: &str = "entered\n.:\nenter\nkept\nold\ntwin\n\nold:\nnew\n";

fn has_tools() -> bool {
    let is_static =
        || Command::new("ldd").arg("/bin/busybox").output().is_ok_and(|said| !said.status.success());
    ["umoci", "skopeo", "busybox"].into_iter().all(crate::has)
        && (is_static() || (crate::skipped(format_args!("it needs busybox-static")), false).1)
}

/// Debian's `docker-registry` on loopback.
pub(crate) struct Registry {
    pub(crate) address: String,
    server: Child,
    _dir: tempfile::TempDir,
}

impl Registry {
    /// Unless it is open, it lets only `ada` in.
    pub(crate) fn start(is_open: bool) -> Option<Self> {
        ["docker-registry", "htpasswd"].into_iter().all(crate::has).then_some(())?;
        let (dir, address) = (tempfile::tempdir().unwrap(), format!("127.0.0.1:{}", ports(1)));
        let login = if is_open { "" } else { ", auth: {htpasswd: {realm: test, path: users}}" };
        let config = format!(
            "{{version: 0.1, storage: {{filesystem: {{rootdirectory: data}}}}, http: {{addr: '{address}'}}{login}}}"
        );
        std::fs::write(dir.path().join("config.yml"), config).unwrap();
        let mut command = Command::new("sh");
        command.args(["-ec", "htpasswd -Bbn ada s3cret > users; exec docker-registry serve config.yml"]);
        let server = command.current_dir(&dir).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        until(|| std::net::TcpStream::connect(&address).is_ok());
        Some(Self { address, server, _dir: dir })
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.server.kill().and_then(|()| self.server.wait()).ok();
    }
}

#[test]
fn an_image_from_a_registry_runs_at_a_plain_and_at_a_slurm_partner_without_root() {
    let Some(people) = People::new().filter(|_| has_tools()) else { return };
    let Some((registry, cluster)) = Registry::start(false).zip(Cluster::slurm_behind(people.prefix(), 2))
    else {
        return;
    };
    let north = people.site(None, Daemon::WithDeputy);
    let (plain, slurm) =
        (people.named("plain", None, Daemon::Alone), people.named("slurm", Some(&cluster), Daemon::Alone));
    [&plain, &slurm].iter().for_each(|partner| partner.site.lend("unlimited", &north.site));
    let (address, ada) = (&registry.address, |script: &str| {
        north.sh("ada", &format!("mkdir -p project; cd project; {script}"))
    });
    ada(&format!("{BUILD}\nskopeo copy -q --dest-tls-verify=false --dest-creds ada:s3cret oci:layout:one docker://{address}/tools/one:1; rm -r layout")).ok();
    let run = |site: &str| ada(&format!("intertie run --at {site} --image {address}/tools/one:1"));
    run("plain").refused(&["docker login"]);
    ada(&format!(
        "skopeo login --tls-verify=false --authfile ~/.docker/config.json -u ada -p s3cret {address}"
    ))
    .ok();
    assert_eq!([run("plain").ok(), run("slurm").ok()], [LISTED, LISTED]);
    ada(&format!("intertie run --image {address}/tools/one:2")).refused(&["has no 2 in tools/one"]);
    assert!(
        text(&north.site.list("jobs")[0]["image"]).starts_with(&format!("{address}/tools/one:1 (sha256:"))
    );
    // `YWRh` begins the credential as Docker stores it.
    let folders = [&north, &plain, &slurm].map(|one| one.site.dir().display().to_string()).join(" ");
    assert_eq!(north.site.shell(&format!("grep -rlE -D skip 's3cret|YWRhOnMzY3JldA' {folders} || true")), "");
}

#[test]
fn an_image_gives_a_job_its_system_its_variables_and_its_entry_point() {
    let (north, mut south) = Site::pair("cpus=2");
    if !has_tools() || !south.has_sandbox() {
        return;
    }
    let sh =
        |script: &str| north.in_project(&format!("run() {{ intertie run --at south \"$@\"; }}\n{script}"));
    let save = "skopeo copy -q oci:layout:one docker-archive:one.tar; skopeo copy -q --dest-compress-format zstd oci:layout:one oci:other:two";
    sh(&format!("{BUILD}\n{save}")).ok();
    for image in ["docker-archive:one.tar", "oci:other"] {
        assert_eq!(sh(&format!("rm -rf ~/.cache; run --image {image}")).ok(), LISTED, "{image}");
    }
    assert_eq!(south.json("cache")["trees"].as_array().unwrap().len(), 1);

    // The layers are not read again, and nothing of the host's system is there.
    let look = "pwd; echo $COLOUR; cat twin; id -un; ls /usr/bin/env /etc/os-release 2>&-; touch /app/x 2>&- || echo read-only";
    let said = sh(&format!(
        "mv layout/blobs/sha256/$(ls -S layout/blobs/sha256 | head -1) layer; run --image oci:layout:one -- sh -c '{look}'"
    ));
    assert_eq!(said.ok(), "entered\n/app\ngreen\nsecond\nnobody\nread-only\n");
    sh("rm -r ~/.cache; run --image oci:layout:one").refused(&["layer 1", "cannot read"]);

    let files = "echo in > data; mkdir set; echo with > set/x; printf '#!/bin/sh\ncat data set/x > out; echo $COLOUR' > job.sh";
    let said = sh(&format!(
        "{files}; run --image oci:other --env COLOUR=red --input data --with set job.sh; cat out; run --image oci:other --no-entrypoint --input data -- cat data"
    ));
    assert_eq!(said.ok(), "red\nin\nwith\nin\n");

    let relative = "cp -a other relative; umoci config --image relative:two --config.entrypoint ./enter";
    assert_eq!(
        sh(&format!("{relative}; run --image oci:relative --input data -- cat data")).ok(),
        "entered\nin\n"
    );
    let said = sh(
        "cp -a other variant; umoci config --image variant:two --config.workingdir /tmp/app; run --image oci:variant",
    );
    assert!(said.status == 126 && said.stderr.contains("the image's working folder /tmp/app"), "{said:?}");
    sh("run --image oci:other:three").refused(&["name one of its tags", "two"]);
    sh("gzip -k one.tar; run --image docker-archive:one.tar.gz").refused(&["decompress it first"]);
    sh("run --image oci:other --gpus 1").refused(&["cannot have GPUs"]);
    sh("umoci config --image other:two --architecture s390x; run --image oci:other")
        .refused(&["needs the attribute s390x"]);
    sh("sed -i s/second/SECOND/ one.tar; rm -r ~/.cache; run --image docker-archive:one.tar")
        .refused(&["in its layer", "does not match its digest"]);
    south.reconfigure("# images = true", "images = false");
    until(|| {
        sh("intertie explain --at south --image docker-archive:one.tar")
            .stdout
            .contains("the admin has turned that off")
    });
}
