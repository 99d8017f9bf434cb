"""Headless Chromium, kept off the network."""

import contextlib
import os
import shutil

from selenium import webdriver
from selenium.common import StaleElementReferenceException
from selenium.webdriver.common.by import By

from tests.harness import program, wait_until

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--hide-scrollbars",
]


class Browser(webdriver.Chrome):
    def __init__(self):
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("google-chrome") or program("chromium")
        for flag in FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):
            options.add_argument(flag)
        options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
        # Given the driver's path, Selenium downloads nothing.
        super().__init__(options, webdriver.ChromeService(program("chromedriver")))
        self.look_like()

    def look_like(self, width=1280, height=800, scheme="light"):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def one(self, selector):
        return self.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        """Read in one step, since the page may change between two."""
        script = "return [...document.querySelectorAll(arguments[0])].map((found) => (found.innerText ?? '').trim())"
        return self.execute_script(script, selector)

    def text(self, selector="main"):
        return " ".join(" ".join(self.texts(selector)).split())

    def wait_for(self, text, selector="main"):
        try:
            wait_until(lambda: text in self.text(selector), f"{text!r} in {selector}", 30)
        except AssertionError as error:
            raise AssertionError(f"{error}; {self.current_url} has: {self.text()}") from None

    def press(self, label, within="main"):
        """Clicks the visible link or button with that text."""

        def pressed():
            with contextlib.suppress(StaleElementReferenceException):
                for found in self.one(within).find_elements(
                    By.XPATH, f'.//*[self::a or self::button][normalize-space()="{label}"]'
                ):
                    if found.is_displayed():
                        found.click()
                        return True
            return False

        wait_until(pressed, f"something to press called {label!r}", 30)

    def follow(self, label, within="main"):
        """Presses, and waits for the page that follows."""
        with self.leaving():
            self.press(label, within)

    @contextlib.contextmanager
    def leaving(self):
        self.execute_script("window.left = true")
        yield
        wait_until(lambda: self.execute_script("return !window.left && document.readyState == 'complete'"), "a page")

    def faults(self):
        """Script errors and breaches of the content security policy since the last call."""
        return [entry["message"] for entry in self.get_log("browser") if entry["source"] != "network"]
