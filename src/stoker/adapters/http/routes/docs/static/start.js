// Where the server asks for a key, it names its models only to those who have it. So the document is fetched again
// once a key has been entered.
const fetchWithKey = () => ({
  statePlugins: {
    auth: {
      wrapActions: {
        authorize: (authorize, system) => async (entered) => {
          authorize(entered);
          const reply = await fetch("openapi.json", { headers: { Authorization: `Bearer ${entered.key.value}` } });
          if (reply.ok) system.specActions.updateSpec(await reply.text());
        },
      },
    },
  },
});

SwaggerUIBundle({
  url: new URL("openapi.json", location.href).href,
  dom_id: "#api",
  plugins: [fetchWithKey],
  tryItOutEnabled: true,
  displayRequestDuration: true,
  defaultModelsExpandDepth: -1,
  validatorUrl: null,
});
