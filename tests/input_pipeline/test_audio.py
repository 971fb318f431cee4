import numpy as np
import pytest
import soundfile

from spmd_asr.input_pipeline.audio import UnreadableAudioError, read_audio, seconds_after
from tests.samples.corpus import tone


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (16_000, 2), (22_050, 1), (44_100, 2), (96_000, 6)])
def test_any_rate_and_channel_count_becomes_mono_at_16_khz(tmp_path, rate, channels):
    samples = np.zeros((rate, channels))
    samples[:, -1] = tone(440, 1, rate)
    soundfile.write(tmp_path / "a.flac", samples, rate)
    read = read_audio(tmp_path / "a.flac", 0, seconds_after(tmp_path / "a.flac", 0), 16_000)
    assert (read.shape, read.dtype) == ((16_000,), np.float32)
    np.testing.assert_allclose(read[200:-200], tone(440, 1)[200:-200] / channels, atol=1e-3)


def test_offset_and_duration_choose_a_segment(tmp_path):
    ramp = np.linspace(0, 1, 32_000, dtype=np.float32)
    soundfile.write(tmp_path / "a.wav", ramp, 16_000, subtype="FLOAT")
    np.testing.assert_array_equal(read_audio(tmp_path / "a.wav", 0.5, 0.25, 16_000), ramp[8000:12_000])
    assert seconds_after(tmp_path / "a.wav", 0.5) == 1.5
    with pytest.raises(UnreadableAudioError, match="has grown"):
        read_audio(tmp_path / "a.wav", 0, 1, 16_000, to_end=True)
    with pytest.raises(UnreadableAudioError, match="not 3 s"):
        read_audio(tmp_path / "a.wav", 0, 3, 16_000)


def test_samples_that_are_not_numbers_make_a_file_unreadable(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.full(1600, np.nan), 16_000, subtype="FLOAT")
    with pytest.raises(UnreadableAudioError, match="not numbers"):
        read_audio(tmp_path / "a.wav", 0, 0.1, 16_000)


@pytest.mark.parametrize("name", ["44k_stereo.mp3", "44k_vorbis.ogg", "48k.opus", "48k_24bit_stereo.flac", "44k.aiff"])
def test_speech_sounds_the_same_in_each_format(shared_data, name):
    paths = [shared_data / "audio-variants" / file for file in (name, "16k_pcm16.wav")]
    converted, plain = (read_audio(path, 0, 1.5, 16_000) for path in paths)
    assert np.corrcoef(converted, plain)[0, 1] > 0.95
