//! The hub's protocol and variables, against a server on this machine.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::mpsc::{self, Receiver},
    thread,
};

use burn_recurrent::data::Tokenizer;

use super::{Folder, read_sample};
use crate::support::in_fresh_process_with;

/// Returns the server's address, and each request's first line.
fn serve() -> (String, Receiver<String>) {
    let (listener, (log, requests)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let address = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let has_token =
                request.iter().any(|line| line.eq_ignore_ascii_case("authorization: Bearer made-up"));
            let path = request[0].split(' ').nth(1).unwrap();
            let (status, body) = match path[1..].split_once("/resolve/main/").unwrap() {
                ("old", file) => (format!("307 Moved\r\nLocation: /own/plain/resolve/main/{file}"), vec![]),
                ("own/gated", _) if !has_token => ("401 Unauthorized".into(), vec![]),
                ("own/gated", "tokenizer_config.json") => {
                    (found("200 OK"), br#"{"eos_token": "<s>"}"#.into())
                }
                ("own/plain" | "own/gated", "tokenizer.json") => {
                    (found("200 OK"), read_sample("llama-like.json"))
                }
                ("own/plain", _) => (found("404 Not Found"), vec![]),
                _ => ("404 Not Found".into(), vec![]),
            };
            log.send(request[0].clone()).unwrap();
            write!(
                stream,
                "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
                body.len()
            )
            .unwrap();
            stream.write_all(if request[0].starts_with("HEAD") { &[] } else { &body }).unwrap();
        }
    });
    (address, requests)
}

fn found(status: &str) -> String {
    format!("{status}\r\nX-Repo-Commit: abc123")
}

#[test]
fn the_hub_is_asked_once_and_its_variables_hold() {
    let (folder, (address, requests)) = (Folder::new(), serve());
    let home = folder.path("home");
    let open = |model: &str, [token, offline]: [&str; 2]| {
        let variables = [
            ("TEST_MODEL", model),
            ("HF_ENDPOINT", &address),
            ("HF_HOME", home.to_str().unwrap()),
            ("HF_HUB_CACHE", ""),
            ("HF_TOKEN", token),
            ("HF_HUB_OFFLINE", offline),
            ("NO_PROXY", "127.0.0.1"),
        ];
        let test = concat!(module_path!(), "::the_hub_is_asked_once_and_its_variables_hold");
        let answer = in_fresh_process_with(test, &variables, || {
            let tokenizer = Tokenizer::open(std::env::var("TEST_MODEL").unwrap());
            tokenizer.map_or_else(
                |error| error.to_string(),
                |tokenizer| format!("ends in {}", tokenizer.end_token()),
            )
        });
        Some((answer?, requests.try_iter().count() > 0))
    };
    let cases = [
        ("own/plain", ["", "1"], "HF_HUB_OFFLINE is set", false),
        ("own/plain", ["", ""], "ends in 2", true),
        ("own/plain", ["", ""], "ends in 2", false),
        ("old", ["", ""], "ends in 2", true),
        ("old", ["", "1"], "ends in 2", false),
        ("own/gated", ["", ""], "gave 401 Unauthorized: check the name, or set HF_TOKEN", true),
        ("own/gated", ["made-up", ""], "ends in 1", true),
        ("own/absent", ["", ""], "has no such model with a tokenizer.json", true),
    ];
    for (model, variables, expected, should_ask) in cases {
        let Some((answer, asked)) = open(model, variables) else { return };
        assert!(
            answer.contains(expected) && asked == should_ask,
            "{model}, {variables:?}: {answer}, {asked}"
        );
    }
    assert!(home.join("hub/models--own--plain/snapshots/abc123/tokenizer.json").exists());
}
