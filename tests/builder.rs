//! What a `Builder` shows of itself.

mod common;

use common::Cluster;
use dista::{Builder, Runtime};

const TOKEN: &str = "hunter2";

fn without_token() -> Builder {
    Runtime::builder().workers(3).head("box:7000").shm(false)
}

#[test]
fn debug_shows_the_settings_and_redacts_the_token() {
    let builder = without_token().token(TOKEN);
    for text in [format!("{builder:?}"), format!("{builder:#?}")] {
        assert!(!text.contains(TOKEN), "{text}");
        assert!(text.contains("<redacted>"), "{text}");
        assert!(text.contains("box:7000"), "{text}");
    }
}

#[test]
fn serde_keeps_every_setting_but_the_token() {
    let builder = without_token().token(TOKEN);
    let json = serde_json::to_string(&builder).unwrap();
    assert_eq!(json, serde_json::to_string(&without_token()).unwrap());
    let bytes = postcard::to_stdvec(&builder).unwrap();
    assert_eq!(bytes, postcard::to_stdvec(&without_token()).unwrap());

    let copies: [Builder; 2] = [
        serde_json::from_str(&json).unwrap(),
        postcard::from_bytes(&bytes).unwrap(),
    ];
    for copy in copies {
        assert_eq!(format!("{copy:?}"), format!("{:?}", without_token()));
    }
}

#[test]
fn a_token_can_still_be_read_from_a_settings_file() {
    let cluster = Cluster::start();
    let settings = serde_json::json!({ "head": cluster.address, "token": Cluster::TOKEN });
    let builder: Builder = serde_json::from_value(settings).unwrap();
    builder.admin().unwrap().status().unwrap();
}
