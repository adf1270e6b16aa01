//! What a guest can and cannot reach.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::Path;

use intertie_backend::local::{Backend, Settings};
use intertie_protocol::Ending;

use super::{Site, backend, contract, has_sandbox, is_root, private_folder, run, settings, shell};

/// Runs each line as a guest; it must succeed.
async fn holds(backend: &Backend, lines: &[&str]) {
    if has_sandbox(backend).await {
        for line in lines {
            let job = run(backend, contract(), shell(line, true)).await;
            assert_eq!(job.outcome.ending, Ending::Exited(0), "{line}\n{job:?}");
        }
    }
}

/// A site that only the sandbox protects: inside a shared folder, and open to every user.
fn exposed_site(shared: &Path) -> std::io::Result<(Backend, UnixListener)> {
    let site = shared.join("site");
    fs::create_dir_all(site.join("keys"))?;
    fs::write(site.join("keys/root"), "secret")?;
    fs::write(shared.join("data"), "public")?;
    let api = UnixListener::bind(site.join("api.sock"))?;
    for path in [
        shared,
        &site,
        &site.join("keys"),
        &site.join("keys/root"),
        &site.join("api.sock"),
        &shared.join("data"),
    ] {
        fs::set_permissions(path, Permissions::from_mode(0o777))?;
    }
    Ok((backend(Settings { share: vec![shared.to_owned()], ..settings(&site) }), api))
}

#[tokio::test]
async fn a_guest_sees_system_folders_and_its_own() {
    let site = Site::new();
    let lines = [
        "[ $PWD = /work ] && touch a /tmp/a /dev/shm/a",
        "[ -z \"$(find /work /tmp /dev/shm -mindepth 1)\" ]",
        "! ls / | grep -vxE 'bin|dev|etc|lib.*|opt|proc|run|sbin|sys|tmp|usr|work'",
        "[ \"$(find /run ! -type d | sort | xargs)\" = '/run/intertie/scontrol /run/intertie/srun' ]",
        "! ls /dev | grep -vxE 'fd|full|null|ptmx|pts|u?random|shm|std(in|out|err)|tty|zero'",
        "! awk '$4 !~ /^ro/ { print $2 }' /proc/mounts | grep -vxE '/work|/tmp|/proc|/dev/shm|/dev/pts'",
        "! touch /a && ! touch /dev/a",
        "echo a > /dev/null && head -c 1 /dev/urandom && ! (: < /dev/tty)",
        "cat /etc/passwd && ! cat /etc/shadow",
        &format!("! ls {}", site.path().display()),
    ];
    holds(&site.backend, &lines).await;
}

#[tokio::test]
async fn a_guest_has_no_privilege_and_can_gain_none() {
    let site = Site::new();
    let not_root = "awk '$2 == 0 { exit 1 }' /proc/self/uid_map /proc/self/gid_map";
    let lines = [
        "[ $(grep -cE '^Cap(Inh|Prm|Eff|Bnd|Amb):.0+$' /proc/self/status) = 5 ]",
        "grep -E '^CapEff:.0+$' /proc/1/status",
        "grep -E '^NoNewPrivs:.1' /proc/self/status && grep -E '^Seccomp:.2' /proc/self/status",
        "grep -x 0 /proc/sys/user/max_user_namespaces && ! unshare -U true",
        "[ $$ = 2 ] && ! (echo 1 > /proc/sys/user/max_user_namespaces)",
        "! grep . /proc/keys",
        "grep -E '^Max processes +2048 +2048' /proc/self/limits",
        if is_root() { not_root } else { "true" },
        if is_root() { "! grep -E '^Groups:.*[0-9]' /proc/self/status" } else { "true" },
    ];
    holds(&site.backend, &lines).await;
}

#[tokio::test]
async fn a_guest_cannot_touch_its_supervisor() {
    let lines = [
        "[ $$ = 2 ] || exit 1; kill -STOP 1; kill -TERM 1; kill -SEGV 1; kill -KILL 1; true",
        "! cat /proc/1/environ && ! readlink /proc/1/fd/0 && ! (: < /proc/1/mem) && ! cat /proc/1/exe",
        "[ $$ = 2 ] && ! prlimit --pid 1 --nofile=0:0 && ulimit -n 100",
        "set -- /proc/[0-9]*; [ \"$*\" = '/proc/1 /proc/2' ]",
    ];
    holds(&Site::new().backend, &lines).await;
}

#[tokio::test]
async fn a_guest_has_its_own_namespaces_and_only_loopback() {
    let site = Site::new();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let connect = format!("bash -c ': < /dev/tcp/127.0.0.1/{}'", listener.local_addr().unwrap().port());
    site.run(shell(&connect, false)).await.succeeded();
    // Refused, and not unreachable: the guest's own loopback is up.
    let mut lines = vec![format!("{connect} 2>&1 | grep refused")];
    for kind in ["user", "mnt", "pid", "net", "ipc", "uts"] {
        let link = format!("/proc/self/ns/{kind}");
        lines.push(format!("[ $(readlink {link}) != '{}' ]", fs::read_link(&link).unwrap().display()));
    }
    holds(&site.backend, &lines.iter().map(String::as_str).collect::<Vec<_>>()).await;
}

#[tokio::test]
async fn a_shared_folder_is_read_only_and_hides_the_site_within_it() {
    let folder = private_folder();
    let (backend, _api) = exposed_site(folder.path()).unwrap();
    let shared = folder.path().display();
    let lines = [
        &*format!(
            "cd {shared} && grep public data && ! touch new && ! (echo > data) && ! ln data /work/data"
        ),
        &format!("cd {shared} && ! cat site/keys/root && [ ! -e site/api.sock ] && [ ! -e site/jobs ]"),
    ];
    holds(&backend, &lines).await;
}

#[tokio::test]
async fn the_site_is_hidden_in_a_folder_shared_through_a_link() {
    let (folder, links) = (private_folder(), private_folder());
    let _site = exposed_site(folder.path()).unwrap();
    let alias = links.path().join("alias");
    symlink(folder.path(), &alias).unwrap();
    let backend = backend(Settings { share: vec![alias.clone()], ..settings(&folder.path().join("site")) });
    holds(&backend, &[&format!("cd {} && grep public data && ! cat site/keys/root", alias.display())]).await;
}

#[tokio::test]
async fn the_probe_finds_a_key_that_guests_can_read() {
    let folder = private_folder();
    let (backend, _api) = exposed_site(folder.path()).unwrap();
    if has_sandbox(&backend).await {
        symlink(folder.path().join("data"), folder.path().join("site/keys/working")).unwrap();
        assert!(backend.probe().await.sandbox.is_err_and(|why| why.contains("a guest can reach")));
    }
}

#[tokio::test]
async fn a_guest_does_not_start_in_half_a_sandbox() {
    let site = Site::new();
    let backend = backend(Settings { share: vec!["/no/such/folder".into()], ..settings(site.path()) });
    assert!(backend.probe().await.sandbox.is_err_and(|why| why.contains("/no/such/folder")));
    run(&backend, contract(), shell("true", true)).await.ended(Ending::NotStarted).notes("sandbox");
}

#[test]
fn folders_that_would_undo_the_sandbox_cannot_be_shared() {
    let site = private_folder();
    for shared in
        ["/", "/proc", "/dev/shm", "/tmp", "relative", "/usr/..", site.path().join("keys").to_str().unwrap()]
    {
        assert!(
            Backend::new(Settings { share: vec![shared.into()], ..settings(site.path()) }).is_err(),
            "{shared}"
        );
    }
}
