//! A branch that moves to a commit which cannot be fetched whole.

use super::{Hub, OFFLINE, answers, loaded, published, server::Fault};

#[test]
fn a_failed_update_leaves_the_last_whole_commit_in_use() {
    let tasks = "tokenizer own/model; locate own/model; load own/model";
    for (file, update) in [
        ("model.safetensors", tasks),
        ("chat_template.jinja", tasks),
        ("chat_template.jinja", "load own/model; locate own/model"),
    ] {
        let (hub, mut files) = (Hub::new(), published("rwkv7"));
        // The first run lists the model's folder before it has the weights.
        hub.run(tasks);
        let before = hub.run(tasks);
        assert!(before.ends_with(&loaded("mamba2")));
        files.insert("chat_template.jinja".into(), "{{ messages }}".into());
        hub.server.publish("own/model", "main", files);
        hub.server.fail("GET", file, [Fault::Status(503); 30]);
        assert!(hub.run(update).contains("cannot be fetched"), "{file}");
        hub.server.mend();

        assert_eq!(answers(hub.start(tasks, OFFLINE)), before, "{file}");
        hub.server.state().is_down = true;
        assert_eq!(hub.run(tasks), before, "{file}");
        hub.server.state().is_down = false;
        hub.run(tasks);
        let after = hub.run(tasks);
        assert!(after.ends_with(&loaded("rwkv7")));
        assert_eq!(answers(hub.start(tasks, OFFLINE)), after, "{file}");
    }
}
