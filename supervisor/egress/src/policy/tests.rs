use super::*;

const NOT_PUBLIC: &str = "127.0.0.1 0.0.0.0 10.1.2.3 172.31.0.1 192.168.1.1 100.100.100.200 169.254.169.254 \
    168.63.129.16 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00:ec2::254 ::ffff:169.254.169.254 \
    64:ff9b::a9fe:a9fe 2002:7f00:1:: ::127.0.0.1";

fn policy(allow: &str, deny: &str) -> Policy {
    let mut policy = Policy::default();
    for rule in allow.split_whitespace() {
        policy.allow(Rule::allowing(rule).unwrap(), false);
    }
    for rule in deny.split_whitespace() {
        policy.deny(Rule::denying(rule).unwrap());
    }
    policy
}

fn host(text: &str) -> Host {
    Host::parse(text).unwrap()
}

#[test]
fn the_most_specific_rule_wins_and_a_tie_goes_to_deny() {
    for (allow, deny, name, port, is_allowed) in [
        ("", "", "a.example", 443, false),
        ("a.example:443", "*", "A.Example.", 443, true),
        ("a.example:443", "", "a.example", 80, false),
        ("a.example:443", "", "b.a.example", 443, false),
        ("*.a.example:443", "", "c.b.a.example", 443, true),
        ("*.a.example:443", "", "a.example", 443, false),
        ("*.a.example:443", "", "notla.example", 443, false),
        ("bücher.example:*", "", "xn--bcher-kva.example", 1, true),
        ("*.example:443", "a.example", "a.example", 443, false),
        ("*.example:443", "*.a.example", "b.a.example", 443, false),
        ("b.a.example:443", "*.a.example", "b.a.example", 443, true),
        ("a.example:443", "a.example:443", "a.example", 443, false),
        ("*", "* *:25", "a.example", 25, false),
        ("*", "* *:25", "8.8.8.8", 26, true),
        ("8.8.8.0/24:53", "8.8.8.8", "0x8.8.8.8", 53, false),
        ("8.8.8.0/24:53", "8.8.8.8", "::ffff:8.8.8.9", 53, true),
        ("0.0.0.0/0:443", "", "a.example", 443, false),
        ("[2606:4700::/32]:443", "", "2606:4700::1", 443, true),
    ] {
        let verdict = policy(allow, deny).check(&host(name), port);
        assert_eq!(verdict.is_ok(), is_allowed, "{name}:{port} under {allow:?} less {deny:?}");
    }
}

#[test]
fn what_is_not_public_takes_a_rule_of_its_own() {
    let open = policy("* 0.0.0.0/0:* [::/0]:* a.example:80", "");
    let name = host("a.example");
    for text in NOT_PUBLIC.split(' ') {
        let address = text.parse().unwrap();
        assert!(
            open.check(&host(text), 80).is_err() && open.check_resolved(&name, address, 80).is_err(),
            "{text}"
        );
        let granted = policy(&host(text).with_port(80), "");
        assert!(granted.check_resolved(&name, address, 80).is_ok(), "{text}");
        assert!(granted.check_resolved(&name, address, 81).is_err(), "{text}");
    }
    open.check_resolved(&name, "93.184.216.34".parse().unwrap(), 80).unwrap();
}

#[test]
fn a_name_is_no_way_into_a_denied_range_unless_a_more_specific_rule_allows_it() {
    for (allow, is_allowed) in
        [("*", false), ("*.example:443", false), ("a.example:443", true), ("* 8.8.8.8:443", true)]
    {
        let policy = policy(allow, "8.8.8.0/24");
        let name = host("a.example");
        let check = |address: &str| policy.check_resolved(&name, address.parse().unwrap(), 443).is_ok();
        assert_eq!([check("8.8.8.8"), check("8.8.4.4")], [is_allowed, true], "{allow}");
    }
}

#[test]
fn an_added_host_is_matched_by_its_address_but_is_not_allowed_by_being_added() {
    let check = |allow| {
        let mut policy = policy(allow, "");
        policy.add_host("DB.", "10.0.0.5".parse().unwrap()).unwrap();
        policy.check(&host("db"), 5432).ok().and_then(|decision| decision.address)
    };
    assert_eq!([check("db:5432"), check("10.0.0.0/8:5432")], [Some([10, 0, 0, 5].into()); 2]);
    assert_eq!(check(""), None);
}

#[test]
fn a_name_is_looked_up_only_if_some_port_of_it_is_open() {
    let policy = policy("a.example:22 *.b.example:*", "c.b.example:443 d.b.example");
    let verdicts = ["a.example", "c.b.example", "d.b.example", "x.a.example"]
        .map(|name| policy.check_lookup(&host(name)).is_ok());
    assert_eq!(verdicts, [true, true, false, false]);
}

#[test]
fn a_narrowing_takes_away_and_never_adds() {
    let narrowed = |allow, deny: &str, except: &str| {
        let rules = |text: &str| text.split_whitespace().map(|rule| Rule::denying(rule).unwrap()).collect();
        let mut policy = policy(allow, "");
        policy.narrow(Narrowing { deny: rules(deny), except: rules(except) });
        policy
    };
    let some = narrowed("*.example:443", "*", "a.example other.test 169.254.169.254");
    let verdicts = [("a.example", 443), ("a.example", 80), ("b.example", 443), ("other.test", 443)];
    assert_eq!(
        verdicts.map(|(name, port)| some.check(&host(name), port).is_ok()),
        [true, false, false, false]
    );
    assert!(
        some.check(&host("169.254.169.254"), 443).is_err() && some.check_lookup(&host("b.example")).is_err()
    );

    let most = narrowed("*", "8.8.0.0/16", "8.8.4.4 b.example");
    let resolved =
        |name, address: &str| most.check_resolved(&host(name), address.parse().unwrap(), 443).is_ok();
    assert!(resolved("a.example", "8.8.4.4") && resolved("b.example", "8.8.8.8"));
    assert!(!resolved("a.example", "8.8.8.8") && most.check(&host("8.8.8.8"), 443).is_err());

    let one = narrowed("*", "*", "a.example");
    assert!(one.check(&host("a.example"), 443).unwrap().pins_server_name);
}

#[test]
fn a_requested_rule_is_covered_only_if_all_its_hosts_are_allowed() {
    for (allow, covered, not) in [
        (
            "*.a.example:443",
            "b.a.example *.a.example *.b.a.example c.a.example:443",
            "* *.example a.example b.a.example:80",
        ),
        ("*", "* *.example 8.8.8.8 8.8.0.0/16", "10.0.0.0/8 169.254.169.254"),
        ("10.0.0.0/8:22", "10.1.0.0/16 10.0.0.1", "* 0.0.0.0/1 10.1.0.0/16:23 a.example"),
    ] {
        let covers = |wanted| policy(allow, "").covers(&Rule::denying(wanted).unwrap());
        assert!(covered.split(' ').all(covers) && !not.split(' ').any(covers), "{allow}");
    }
}

#[test]
fn a_connection_cannot_ask_its_server_for_another_name() {
    let policy = policy("* a.example:443", "bad.example");
    let accepts = |to, server_name| {
        policy.accepts_server_name(&host(to), 443, policy.check(&host(to), 443).unwrap(), server_name)
    };
    assert!(accepts("a.example", "A.EXAMPLE.") && accepts("8.8.8.8", "dns.example"));
    assert!(
        !accepts("a.example", "b.example") && !accepts("a.example", "") && !accepts("8.8.8.8", "bad.example")
    );
}
