// Shows the panel that the URL's fragment names.

const panels = [...document.querySelectorAll(".panel")];

export const getPanel = (task) => panels.find((panel) => panel.dataset.task === task);

export function showPanel() {
  const firstEnabledPanel = panels.find((panel) => !panel.querySelector("fieldset").disabled);
  const activePanel = getPanel(location.hash.slice(1)) ?? firstEnabledPanel ?? panels[0];
  for (const panel of panels) panel.hidden = panel !== activePanel;
  for (const link of document.querySelectorAll("nav a")) {
    link.setAttribute("aria-current", link.hash === `#${activePanel.dataset.task}` && "page");
  }
}

export function navigateTo(task) {
  location.hash = task;
  showPanel();
  document.querySelector("nav [aria-current=page]").focus(); // the previously focused element is in a hidden panel
}

addEventListener("hashchange", showPanel);
