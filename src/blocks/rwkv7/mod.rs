mod channel_mix;
mod shift;
mod time_mix;
mod time_mix_config;

pub use channel_mix::{Rwkv7ChannelMix, Rwkv7ChannelMixConfig};
pub use shift::shift_and_mix;
pub use time_mix::Rwkv7TimeMix;
pub use time_mix_config::Rwkv7TimeMixConfig;
