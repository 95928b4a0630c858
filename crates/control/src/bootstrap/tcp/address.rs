//! Parses the relay server's address, and selects the interface to listen on.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use hetu_core::Result;

pub const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// All interfaces, for IPv4 and IPv6.
pub const WILDCARD: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Address {
    pub host: Option<String>,
    pub port: Option<u16>,
}

impl Address {
    /// Parses `text`, the value of the parameter or variable `name`. `port` is a port that was
    /// given separately.
    pub fn parse(name: &str, text: &str, port: Option<u16>) -> Result<Self> {
        let address = Self::parse_text(text).ok_or_else(|| {
            error!(
                Invalid,
                "{name}={text} is not valid; expected a host name or an IP address, optionally \
                 with a port, such as node1, 10.0.0.1:29500, [fd00::1]:29500 or tcp://node1:29500"
            )
        })?;
        if let Some((embedded_port, port)) = address.port.zip(port) {
            ensure!(
                embedded_port == port,
                "{name}={text} has port {embedded_port}, but port {port} is given too"
            );
        }
        Ok(Self { port: address.port.or(port).filter(|&port| port != 0), ..address })
    }

    fn parse_text(text: &str) -> Option<Self> {
        let text = text.trim().trim_matches(['"', '\'']).trim();
        let text = match text.split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("tcp") => {
                rest.split(['/', '?']).next()?
            }
            _ => text,
        };
        let (host, port) = match text.strip_prefix('[') {
            Some(rest) => match rest.split_once(']')? {
                (host, "") => (host, ""),
                (host, suffix) => (host, suffix.trim_start().strip_prefix(':')?),
            },
            None if is_ipv6(text) => (text, ""),
            None => text.rsplit_once(':').unwrap_or((text, "")),
        };
        let (host, port) = (host.trim(), port.trim());
        let is_host_name = host
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character));
        let port = (!port.is_empty()).then(|| port.parse()).transpose().ok()?;
        let address = Self { host: (!host.is_empty()).then(|| host.into()), port };
        (is_host_name || is_ipv6(host)).then_some(address)
    }
}

/// Whether `text` is an IPv6 address, with or without a zone such as `%eth0`.
fn is_ipv6(text: &str) -> bool {
    text.split_once('%').map_or(text, |(address, _)| address).parse::<Ipv6Addr>().is_ok()
}

/// The IP address of `host`, if it needs no name lookup.
pub fn parse_ip(host: &str) -> Option<IpAddr> {
    let names = ["localhost", "localhost.", "localhost.localdomain", "ip6-localhost"];
    let is_localhost = names.iter().any(|name| name.eq_ignore_ascii_case(host));
    if is_localhost { Some(LOOPBACK) } else { host.parse().ok() }
}

/// The address on which rank 0 listens so that all ranks reach it as `host`.
pub fn select_listen_ip(host: &str, is_multi_host: Option<bool>) -> IpAddr {
    match parse_ip(host) {
        Some(ip) if !(ip.is_loopback() && is_multi_host == Some(true)) => ip,
        // Other hosts may resolve a name differently: Debian maps the local host name to 127.0.1.1.
        _ => WILDCARD,
    }
}

/// Formats `host` with `ports`, such as `node1:20001` or `[::1]:20001/24005`.
pub fn format_address(host: &str, ports: &[u16]) -> String {
    let ports = ports.iter().map(u16::to_string).collect::<Vec<_>>().join("/");
    if host.contains(':') { format!("[{host}]:{ports}") } else { format!("{host}:{ports}") }
}

#[test]
fn valid_address_forms_parse_and_invalid_ones_are_rejected() {
    let cases = [
        (" node-1.example ", Some("node-1.example"), None),
        ("node1 : 80", Some("node1"), Some(80)),
        ("'10.0.0.1:80'", Some("10.0.0.1"), Some(80)),
        ("TCP://node1:80/?rank=0", Some("node1"), Some(80)),
        ("fd00::1:80", Some("fd00::1:80"), None),
        ("::1:29500", Some("::1"), Some(29500)),
        ("[::1]", Some("::1"), None),
        ("tcp://[fe80::1%eth0]:80", Some("fe80::1%eth0"), Some(80)),
        (":80", None, Some(80)),
        (" ", None, None),
    ];
    for (text, host, port) in cases {
        let expected = Address { host: host.map(Into::into), port };
        assert_eq!(Address::parse_text(text), Some(expected), "{text}");
    }
    for text in ["a b", "a,b", "a:65536", "a:b", "[::1", "[::1]80", "file:///tmp/store", "env://"] {
        assert_eq!(Address::parse_text(text), None, "{text}");
    }
}
