//! One job at several sites.

use crate::cluster::{Cluster, ports};
use crate::harness::{Site, until};

/// Each part prints when it began. The first listens, and the second calls it by the host that it is told.
const MEET: &str = r#"
use IO::Socket::INET;
my ($port, $line) = @ARGV;
if ($ENV{INTERTIE_RANK} == 0) {
    $line = IO::Socket::INET->new(LocalAddr => "127.0.0.1:$port", Listen => 1, Timeout => 20)->accept or die;
} else {
    for (1 .. 200) {
        last if $line = IO::Socket::INET->new("$ENV{INTERTIE_PART_0_HOSTS}:$port");
        select undef, undef, undef, 0.1;
    }
}
print $line "$ENV{INTERTIE_SITE}\n";
print "part $ENV{INTERTIE_RANK} of $ENV{INTERTIE_PARTS} heard ", scalar <$line>;
"#;

#[test]
fn parts_at_a_local_and_a_slurm_site_start_together_and_exchange_data() {
    let Some(cluster) = Cluster::slurm(2) else { return };
    let (north, mut south) = (Site::serving("north --cpus 2"), cluster.site("south", ""));
    south.lend("unlimited", &north);
    std::fs::write(north.home().join("meet"), MEET).unwrap();
    let flags = "--split --part cpus=2,at=north --part cpus=4,at=south --exchange 1M --time 2m --input meet";
    let line = format!("run {flags} -- date +%s%3N; echo $INTERTIE_PART_1_CPUS; perl meet {}", ports(8));
    north.say(&line).refused(&["gives them no network"]);
    south.reconfigure("# split_network = false", "split_network = true");
    until(|| north.say(&format!("explain {flags}")).stdout.contains("would book"));

    let said = north.say(&line).ok();
    let [first, "4", "part 0 of 2 heard south", second, "4", "part 1 of 2 heard north"] =
        said.lines().collect::<Vec<_>>()[..]
    else {
        panic!("{said}")
    };
    let apart = first.parse::<u64>().unwrap().abs_diff(second.parse().unwrap());
    eprintln!("the parts began {apart} ms apart");
    assert!(apart < 2000, "{said}");
}

#[test]
fn the_broker_splits_only_what_no_site_can_take_and_a_failed_part_fails_the_job() {
    let [south, north, east] = Site::line(["south --cpus 8", "north --cpus 4", "east --cpus 8"], "");
    let told = |cpus: u32| {
        let line = format!("run --split --cpus {cpus} -- echo $INTERTIE_RANK/$INTERTIE_PARTS");
        north.say(&line).ok()
    };
    assert_eq!([told(8), told(20)], ["0/1\n", "0/3\n1/3\n2/3\n"]);
    north.say("run --split --cpus 21 -- true").refused(&["could give 8 CPUs"]);
    let failed = north.say("run --split --cpus 12 -- exit $((INTERTIE_RANK * 7))");
    assert_eq!(failed.status, 7, "{failed:?}");
    assert!([south, east].iter().all(|site| site.json("status")["pools"][0]["in_use"]["cpus"] == 0));
}
