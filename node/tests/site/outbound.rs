//! The outbound network of jobs, between network namespaces of the test's own.

#[test]
fn a_job_reaches_public_addresses_only_if_it_asks_and_its_vo_is_allowed_and_never_the_host_or_a_private_range()
 {
    if std::fs::File::options().write(true).open(intertie_runner::wrapper::TUN).is_err()
        || !crate::has("/usr/bin/python3")
    {
        return crate::skipped(format_args!("it needs /dev/net/tun and Python"));
    }
    let Some(said) = crate::namespaces::run("outbound.sh") else { return };
    let with_network = "tcp 203.0.113.2\nudp 203.0.113.2\nname 203.0.113.2\nclosed port False\nechoed True\nlast words\nreset\n2000000\n";
    assert_eq!(said, format!("refused 2\nrefused 1\ntcp\nudp\n{with_network}begun\n"));
}
