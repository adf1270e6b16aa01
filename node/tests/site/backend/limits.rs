//! Memory, CPUs, processes and GPUs.

use std::fs;
use std::path::PathBuf;

use intertie_backend::local::Settings;
use intertie_protocol::{Amount, Ending, Span};
use intertie_runner::order::Order;

use super::{Site, backend, contract, private_folder, run, settings, shell};

/// Holds so many mebibytes until the command after it has ended.
fn hold(mebibytes: u32, meanwhile: &str) -> String {
    format!("dd if=/dev/zero bs={mebibytes}M count=1 2>/dev/null | {{ head -c 1 >/dev/null; {meanwhile}; }}")
}

#[tokio::test]
async fn a_tree_that_exceeds_its_memory_together_is_out_of_memory() {
    let site = Site::new();
    for sandbox in site.modes().await {
        let mut order = shell(&format!("for i in 1 2 3; do {} & done; wait", hold(24, "sleep 100")), sandbox);
        order.amount.memory = 48 << 20;
        site.run(order).await.ended(Ending::OutOfMemory);
    }
}

#[tokio::test]
async fn memory_and_cpu_time_are_measured() {
    let site = Site::new();
    for sandbox in site.modes().await {
        // Spins until it has had 300 ms of CPU time, however busy the machine is.
        let spin = "until read s < /proc/$$/stat; set -- $s; [ $((${14} + ${15})) -ge 30 ]; do :; done";
        let script = format!("{}; {spin}", hold(32, "true"));
        let job = site.run(shell(&script, sandbox)).await;
        job.succeeded();
        assert!((32 << 20..128 << 20).contains(&job.outcome.peak_memory), "{job:?}");
        assert!(job.outcome.cpu_time >= Span(290), "{job:?}");
    }
}

#[tokio::test]
async fn amounts_beyond_the_machine_still_run() {
    let site = Site::new();
    for sandbox in site.modes().await {
        for (cpus, memory) in [(0, 0), (4096, 1 << 50), (u64::MAX, u64::MAX)] {
            let (amount, duration) = (Amount { cpus, memory, gpus: 0 }, Span(u64::MAX));
            let order = Order { amount, duration, output_limit: u64::MAX, ..shell("true", sandbox) };
            site.run(order).await.succeeded();
        }
    }
}

#[tokio::test]
async fn cgroups_carry_the_limits_beneath_the_daemons_own_and_are_removed() {
    let site = Site::new();
    let abilities = site.backend.probe().await;
    if [abilities.memory, abilities.cpu].iter().any(|how| how.as_deref() != Some("cgroup v1")) {
        return crate::skipped(format_args!("no cgroup v1 to write to"));
    }
    let group = |table: &str, controller: &str| {
        let fields = table.lines().map(|line| line.splitn(3, ':').collect::<Vec<_>>());
        let mut named = fields.filter(|fields| fields[1].split(',').any(|name| name == controller));
        PathBuf::from(format!("/sys/fs/cgroup/{controller}{}", named.next().unwrap()[2]))
    };
    let own = fs::read_to_string("/proc/self/cgroup").unwrap();
    for sandbox in site.modes().await {
        let contract = contract();
        let job = site.start(contract, shell("cat /proc/self/cgroup; sleep 100", sandbox)).await;
        let table = site.stdout(contract);
        let limits = [
            ("memory", "memory.limit_in_bytes", "268435456\n"),
            ("cpu", "cpu.cfs_quota_us", "100000\n"),
            ("pids", "pids.max", "2048\n"),
        ];
        for (controller, file, limit) in limits {
            assert_eq!(group(&table, controller).parent().unwrap(), group(&own, controller));
            assert_eq!(fs::read_to_string(group(&table, controller).join(file)).unwrap(), limit);
        }
        site.backend.stop(contract).await;
        job.await.unwrap();
        assert!(limits.iter().all(|(controller, ..)| !group(&table, controller).exists()));
    }
}

#[tokio::test]
async fn no_two_jobs_share_a_gpu_even_across_a_restart() {
    let folder = private_folder();
    let restart = || backend(Settings { gpus: 3, ..settings(folder.path()) });
    let site = Site { backend: restart(), folder: private_folder() };
    let order = |gpus, then: &str, sandbox| {
        let mut order = shell(&format!("echo $INTERTIE_GPUS/$CUDA_VISIBLE_DEVICES; {then}"), sandbox);
        order.env.push(("CUDA_VISIBLE_DEVICES".into(), "9".into()));
        order.amount.gpus = gpus;
        order
    };
    let holder = contract();
    let holding = site.start(holder, order(2, "sleep 100", false)).await;
    for sandbox in site.modes().await {
        let expected = if sandbox { "2/0\n" } else { "2/2\n" };
        assert_eq!(run(&restart(), contract(), order(1, "", sandbox)).await.succeeded(), expected);
    }
    assert_eq!(site.run(order(0, "", false)).await.succeeded(), "/\n");
    site.run(order(2, "", false)).await.ended(Ending::NotStarted).notes("1 are free");
    site.backend.stop(holder).await;
    assert_eq!(holding.await.unwrap().stdout, "0,1/0,1\n");
    assert_eq!(site.run(order(3, "", false)).await.succeeded(), "0,1,2/0,1,2\n");
}
